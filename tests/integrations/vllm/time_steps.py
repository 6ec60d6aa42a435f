"""The time that the connector's hooks take of a worker's thread in each step, with 256 requests in flight.

It runs vLLM's own engine around a toy model of 32 layers. `make bench-vllm` runs this program.
"""

import statistics
import tempfile
import time
from pathlib import Path

from connectors.test_vllm_handoffs import complete, name_decoder_first, prefill, prompt_of
from connectors.toy_model import Setup, run
from crossdock import directory
from crossdock.connectors.vllm._params import ID, new_token
from modelless import VllmEngine

IN_FLIGHT, LAYERS, STEPS, TARGET_US = 256, 32, 40, 100
WORKER_HOOKS = """handle_preemptions bind_connector_metadata start_load_kv save_kv_layer wait_for_save
    get_transfer_results get_block_ids_with_load_errors get_kv_connector_stats build_connector_worker_meta
    get_kv_connector_kv_cache_events clear_connector_metadata""".split()  # noqa: SIM905
SCHEDULER_HOOKS = """on_new_request get_num_new_matched_tokens update_state_after_alloc build_connector_meta
    update_connector_output request_finished_all_groups has_pending_push_work""".split()  # noqa: SIM905


class Stopwatch:
    """Sums the wall time of some of a connector's hooks, which includes any wait for the GIL."""

    def __init__(self, connector, hooks):
        self.seconds = 0.0
        for hook in hooks:
            setattr(connector, hook, self.timed(getattr(connector, hook)))

    def timed(self, hook):
        def call(*arguments):
            began = time.perf_counter()
            result = hook(*arguments)
            self.seconds += time.perf_counter() - began
            return result

        return call

    def take(self):
        seconds, self.seconds = self.seconds, 0.0
        return 1e6 * seconds


def report(case, engine, act):
    """`act` makes the engine take one or more steps. Returns whether the worker's median meets the target."""
    laps, step = [], engine.step
    watches = (
        Stopwatch(engine.workers[0].connector, WORKER_HOOKS),
        Stopwatch(engine.scheduler.connector, SCHEDULER_HOOKS),
    )

    def timed_step():
        step()
        laps.append([watch.take() for watch in watches])

    engine.step = timed_step
    for number in range(STEPS):
        act(number)
    del engine.step
    for connector in engine.workers[0].connector, engine.scheduler.connector:
        for hook in (*WORKER_HOOKS, *SCHEDULER_HOOKS):
            vars(connector).pop(hook, None)
    worker, scheduler = zip(*laps, strict=True)
    median = statistics.median(worker)
    print(
        f"{case}: worker {median:.0f} us (mean {statistics.mean(worker):.0f}), "
        f"scheduler {statistics.median(scheduler):.0f} us"
    )
    return median < TARGET_US


def main(key_file):
    VllmEngine.spoil_unused_blocks = lambda engine: None  # That check would take most of the time.
    setup = Setup(layers=LAYERS * ("full",), blocks=3000, step_tokens=512, key_file=key_file)
    prefiller, decoder = VllmEngine(setup), VllmEngine(setup)
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    for seed in range(IN_FLIGHT):
        prefiller.add(prompt_of(20, seed), {"do_remote_decode": True})
    run([prefiller], lambda: not prefiller.scheduler.has_unfinished_requests())
    met = [report("prefiller, offers waiting", prefiller, lambda number: prefiller.step())]

    # These loads stay in flight, since their prefills stop after the first chunk.
    stalled = VllmEngine(Setup(**vars(setup) | {"step_tokens": 16 * IN_FLIGHT}))
    to_stalled, to_waiting = name_decoder_first(stalled, decoder)
    stalled.scheduler.scheduler_config.long_prefill_token_threshold = 16
    for seed in range(IN_FLIGHT):
        named = {ID: new_token()}
        stalled.add(prompt_of(40, seed), to_stalled | named)
        decoder.add(prompt_of(40, seed), to_waiting | named)
    stalled.step()
    run([decoder], lambda: decoder.used_blocks() == 3 * IN_FLIGHT)
    time.sleep(2)
    # With nothing to compute, the connector would put the engine to sleep, which takes no time from a model.
    decoder.add(prompt_of(8), max_tokens=STEPS)
    met.append(report("decoder, loads waiting", decoder, lambda number: decoder.step()))

    def pull(number):
        prompt = prompt_of(40, 1000 + number)
        complete(decoder, prompt, prefill(prefiller, prompt))

    def push(number):
        prompt, named = prompt_of(40, 2000 + number), {ID: new_token()}
        outcome = decoder.add(prompt, to_decoder | named)
        decoder.step()
        prefiller.add(prompt, to_prefiller | named)
        prefiller.step()
        run([decoder], lambda: outcome.ended)

    met.append(report("decoder, with one more request at a time", decoder, pull))
    met.append(report("prefiller, with a new offer in each step", prefiller, lambda n: pull(STEPS + n)))
    met.append(report(f"prefiller, pushing {LAYERS} layers in each step", prefiller, push))
    for engine in prefiller, decoder, stalled:
        engine.close()
    return all(met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (key := Path(folder, "key")).write_text(directory.new_key())
        raise SystemExit(not main(str(key)))
