from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import backend_context


def test_hparams_tab_lists_settings_and_metrics_of_all_tasks(launch, tmp_path):
    directory = launch("data=linear", "data.runs=5", "data.steps=10", "dictionary=identity")
    launch("task=summarize", f"task.sweep={directory}")
    multiplexer = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(tmp_path))
    multiplexer.Reload()
    provider = data_provider.MultiplexerDataProvider(multiplexer, str(tmp_path))
    backend, request = backend_context.Context(TBContext(data_provider=provider)), RequestContext()
    metadata = backend.hparams_metadata(request, "")
    hyperparameters = backend.hparams_from_data_provider(request, "", limit=None)
    experiment = backend.experiment_from_metadata(request, "", True, metadata, hyperparameters)
    assert {"data/runs", "task/sweep"} <= {x.name for x in experiment.hparam_infos}
    assert {"trusted_modes", "runs"} <= {x.name.tag for x in experiment.metric_infos}
