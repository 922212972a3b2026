import time
from types import SimpleNamespace

import psutil
import pytest

from opstudy import cli
from opstudy.run import doctor
from opstudy.system import machine


@pytest.mark.slow
def test_the_report_gives_the_facts_and_a_remedy_for_each_problem(gaudi, tmp_path, monkeypatch, capsys):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs another NumPy')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    monkeypatch.setenv("MY_TOKEN", "not-for-showing")
    assert cli.main(["doctor"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    identity = machine.identity()
    assert "hpu: 1 found; use DEVICE=hpu" in text
    assert f"torch {identity['versions']['torch']}" in text
    assert " ".join(identity["cpu_flags"]) in text
    assert "in torch, threads:" in text
    assert "Load other processes are using" in text
    assert "CUDA_LAUNCH_BLOCKING=1 makes every launch wait. Unset it." in text
    assert "numba cannot be imported (ImportError: Numba needs another NumPy). The rows of" in text
    assert "not-for-showing" not in text
    assert not gaudi.events()


def test_the_doctor_does_not_count_itself_among_the_other_processes(monkeypatch):
    def spin(seconds):
        end = time.process_time() + seconds
        while time.process_time() < end:
            pass

    monkeypatch.setattr(time, "sleep", spin)
    monkeypatch.setattr(machine, "usable_cpus", lambda: [0])
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=time.process_time())])
    assert doctor._busy_cores() == pytest.approx(0, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["raise OSError('a library is missing')", "import os; os._exit(3)"])
def test_a_broken_torch_is_reported(source, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(source)
    (tmp_path / "numba.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    text = " ".join(doctor.report().split())
    assert "torch cannot be imported" in text
    assert text.count("A device is unusable") == 1


def test_harmless_variables_are_no_problem(monkeypatch):
    monkeypatch.setenv("KMP_DUPLICATE_LIB_OK", "True")  # as importing threadpoolctl does
    assert "KMP_DUPLICATE_LIB_OK" not in doctor.machine.speed_variables()
    variables = {"OPENBLAS_CORETYPE": "Haswell", "OMP_NUM_THREADS": "1"}
    first, second = doctor.variable_problems(variables)
    assert "choice of CPU instructions" in first
    assert "threads=N" in second


def test_load_memory_runtimes_and_a_missing_compiler_are_problems(monkeypatch):
    pools = [{"file": name, "user_api": "openmp"} for name in ("libgomp.so", "libiomp5.so")]
    monkeypatch.setattr(doctor.machine.shutil, "which", lambda name: name)
    assert not list(doctor.machine_problems(0.1, 16, pools[:1]))
    monkeypatch.setattr(doctor.machine.shutil, "which", lambda name: None)
    load, memory, runtimes, compiler = doctor.machine_problems(1.5, 1, pools)
    assert "1.5 cores" in load
    assert "1.0 GiB" in memory
    assert "libgomp.so and libiomp5.so" in runtimes
    assert "Install g++" in compiler
