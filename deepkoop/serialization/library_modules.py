"""deepkoop's own trainable modules, which are stored like a user's: by attributes and tensors.

Their tags and attribute names are the file format, as those of the schemas are.
"""

from torch import nn

from deepkoop.models import autoencoder, latent_operators, network_parts, networks

MODULES_BY_TAG: dict[str, type[nn.Module]] = {
    "deepkoop.mlp": networks.MLP,
    "deepkoop.residual_mlp": networks.ResidualMLP,
    "deepkoop.convolutional_encoder": networks.ConvolutionalEncoder,
    "deepkoop.convolutional_decoder": networks.ConvolutionalDecoder,
    "deepkoop.linear_operator": latent_operators.LinearOperator,
    "deepkoop.stable_operator": latent_operators.StableOperator,
    "deepkoop.edmd_operator": latent_operators.EDMDOperator,
    "deepkoop.state_dependent_operator": latent_operators.StateDependentOperator,
    "deepkoop.module_operator": latent_operators.ModuleOperator,
    "deepkoop.standardizer": autoencoder.Standardizer,
    "deepkoop.least_squares_decoder": autoencoder.LeastSquaresDecoder,
    "deepkoop.autoencoder": autoencoder.KoopmanAutoencoder,
    "deepkoop.frozen_network": network_parts.FrozenNetwork,
    "deepkoop.network_encoder": network_parts.NetworkEncoder,
    "deepkoop.network_decoder": network_parts.NetworkDecoder,
    "deepkoop.encoder_dictionary": network_parts.EncoderDictionary,
    "deepkoop.network_operator": network_parts.NetworkOperator,
    "deepkoop.network_flow_map": network_parts.NetworkFlowMap,
}
TAGS_BY_MODULE = {module: tag for tag, module in MODULES_BY_TAG.items()}
