import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import mpmath
import pytest
import sympy

import deepkoop as dk
from deepkoop.analytic.timeout import run_with_timeout

# SymPy works on the integral of its reciprocal for minutes.
INTRACTABLE_SYSTEM = dk.System({"x": "1/(1 + x**3.55) - x/2 + sin(x)/9"})


def get_global_state():
    alarm = signal.getsignal(signal.SIGALRM) if hasattr(signal, "SIGALRM") else None
    return threading.active_count(), mpmath.mp.prec, sys.gettrace(), sys.getprofile(), alarm


def test_run_with_timeout_interrupts_loop_and_restores_global_state():
    def loop_forever():
        with mpmath.workprec(999):
            while True:
                try:
                    sympy.Integer(1) + 1
                except Exception:
                    continue

    before = get_global_state()
    assert run_with_timeout(loop_forever, 0.05) is None
    assert get_global_state() == before


def test_integrating_factor_falls_back_to_quadrature_off_main_thread():
    before, start_time = get_global_state(), time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        g = pool.submit(
            dk.integrating_factor, INTRACTABLE_SYSTEM, 1, box=[0, 3], seconds=0.2
        ).result()
    assert time.perf_counter() - start_time < 10
    assert g.expression is None
    end = dk.simulate(INTRACTABLE_SYSTEM, [[0.2]], dt=1, steps=1).runs[0][1]
    assert g(end) / g([0.2]) == pytest.approx(float(sympy.E), rel=1e-9)
    assert get_global_state() == before


def test_integrating_factor_raises_when_listing_zeros_times_out():
    with pytest.raises(dk.DeepKoopError, match=r"within 0\.1 s\. Pass box"):
        dk.integrating_factor(INTRACTABLE_SYSTEM, 1, seconds=0.1)
