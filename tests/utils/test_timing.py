import torch

from edgeseg.utils import timing


def test_calls_are_interleaved_and_warmup_is_excluded(monkeypatch):
    elapsed = []
    durations = {"a": iter([100, 1, 2, 9]), "b": iter([200, 30, 10, 20])}
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(elapsed))
    functions = {name: lambda name=name: elapsed.append(next(durations[name])) for name in durations}
    assert timing.measure_median_seconds(functions, repeats=3, warmup=1) == {"a": 2, "b": 20}
    assert elapsed == [100, 200, 1, 30, 2, 10, 9, 20]


def test_cuda_is_synchronized_around_each_call(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: events.append("wait"))
    timing.measure_median_seconds({"a": lambda: events.append("work")}, repeats=1, warmup=0)
    assert events == ["wait", "work", "wait"]
