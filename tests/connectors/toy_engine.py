"""An engine that calls the connector's scheduler and ranks as vLLM's does, so that CI needs no vLLM.

tests/integrations/vllm/modelless.py has the same methods, on vLLM's own engine.
"""

import itertools
import pickle
from collections import Counter
from types import SimpleNamespace

import numpy as np
from crossdock.connectors.vllm._groups import Group, Kind
from crossdock.connectors.vllm._parts import Layer, Parts, Ranks, outline
from crossdock.connectors.vllm._rank import Rank
from crossdock.connectors.vllm._scheduler import Scheduler, Settings
from crossdock.connectors.vllm._splits import state_splits

from connectors import toy_model
from connectors.toy_model import HEAD_SIZE, KV_HEADS, WINDOW, Outcome

KINDS = {"window": Kind.WINDOW, "mamba": Kind.STATE}
STATE_BLOCK = 1 << 20


class Blocks:
    """One cache group's blocks, and the block table of each request."""

    def __init__(self, group, count):
        self.group, self.block_pool, self.blocks = group, self, range(count)
        self.references, self.tables = Counter(), {}

    def touch(self, blocks):
        assert all(self.references[block] for block in blocks)
        self.references.update(blocks)

    def free_blocks(self, blocks):
        assert all(self.references[block] for block in blocks)
        self.references.subtract(blocks)

    def unused(self):
        return [block for block in self.blocks[1:] if not self.references[block]]

    def get_num_skipped_tokens(self, tokens):
        return max(0, tokens - WINDOW + 1) if self.group.kind is Kind.WINDOW else 0

    def allocate(self, request, computed, tokens):
        table, size = self.tables.setdefault(request, []), self.group.block_tokens
        dropped = self.get_num_skipped_tokens(computed) // size
        self.free_blocks([block for block in table[:dropped] if block])
        table[:dropped] = dropped * [0]
        new = self.unused()[::-1][: -(-tokens // size) - len(table)]
        self.references.update(new)
        table += new

    def free(self, request):
        self.free_blocks([block for block in self.tables.pop(request, []) if block])


class Request:
    prompt_embeds = prompt_is_token_ids = lora_request = cache_salt = None
    skip_reading_prefix_cache = resumable = False
    mm_features = ()

    def __init__(self, name, prompt, params, max_tokens, cache_salt):
        self.request_id, self.kv_transfer_params, self.max_tokens = name, params, max_tokens
        self.prompt_token_ids, self._all_token_ids, self.cache_salt = list(prompt), list(prompt), cache_salt
        self.num_prompt_tokens, self.num_computed_tokens, self.block_hashes = len(prompt), 0, []
        self.outcome, self.state = Outcome(), "waiting"

    def update_block_hashes(self):
        """This engine has no prefix cache."""


class ToyEngine:
    def __init__(self, setup):
        self.setup, self.requests, self.preempted = setup, {}, set()
        self.names, self.loaded, self.observed = itertools.count(), Counter(), Counter()
        kinds = [KINDS.get(kind, Kind.FULL) for kind in setup.layers]
        self.group_of = [list(dict.fromkeys(kinds)).index(kind) for kind in kinds]
        self.groups = {
            index: Group(kind, STATE_BLOCK if kind is Kind.STATE else setup.block)
            for index, kind in zip(self.group_of, kinds, strict=True)
        }
        self.managers = [Blocks(group, setup.blocks) for group in self.groups.values()]
        self.coordinator = SimpleNamespace(single_type_managers=self.managers)
        self.workers = [worker for rank in range(setup.tp) for worker in self.make_stages(rank)]
        self.scheduler = Scheduler(
            Settings(setup.key_file, setup.lease),
            self.groups,
            ranks=len(self.workers),
            prefills=setup.role != "kv_consumer",
            decodes=setup.role != "kv_producer",
        )
        self.scheduler.start([worker.rank.manifest for worker in self.workers], self)

    def make_stages(self, rank):
        setup = self.setup
        stages = [{layer: self.make_layer(layer, rank) for layer in setup.stage(n)} for n in range(setup.pp)]
        grouped = [
            {
                group: [each for n, each in layers.items() if self.group_of[n] == group]
                for group in self.groups
            }
            for layers in stages
        ]
        for stage, layers in enumerate(stages):
            ranks = Ranks(rank, setup.tp, stage, list(map(outline, grouped)))
            parts = Parts(setup.model, self.groups, grouped[stage], ranks)
            yield SimpleNamespace(tp_rank=rank, layers=layers, rank=Rank("toy", parts, setup.lease))

    def make_layer(self, layer, rank):
        setup, kind = self.setup, self.setup.layers[layer]
        if kind == "mamba":
            states = tuple(np.zeros((setup.blocks, *shape), np.float32) for shape in setup.state_shapes())
            splits = state_splits("MAMBA2", setup.state_shapes(), setup.tp, dim_first=False, groups=1)
            return Layer(str(layer), states, splits=splits)
        size, heads = setup.kernel_block or setup.block, len(setup.heads(layer, rank))
        cache = np.zeros((setup.blocks * setup.block // size, heads, size, 2 * HEAD_SIZE), np.float32)
        packing = f"blocks of {size}" if setup.packed else ""
        return Layer(
            str(layer), (cache,), packing, 1 if kind == "latent" else KV_HEADS, streams=kind != "draft"
        )

    def get_block_ids(self, request):
        return [list(manager.tables[request]) for manager in self.managers]

    def add(self, prompt, params=None, max_tokens=1, cache_salt=None):
        request = Request(str(next(self.names)), prompt, params, max_tokens, cache_salt)
        self.requests[request.request_id] = request
        self.scheduler.add(request)
        return request.outcome

    def abort(self, outcome):
        self.finish(self.find(outcome), succeeded=False)

    def preempt(self, outcome):
        request = self.find(outcome)
        self.free(request)
        request.state, request.num_computed_tokens = "waiting", 0
        self.preempted.add(request.request_id)

    def used_blocks(self):
        return sum(self.setup.blocks - 1 - len(manager.unused()) for manager in self.managers)

    def tensors(self, layer):
        return self.workers[0].layers[layer].tensors

    def is_idle(self):
        return not self.requests and not self.scheduler.busy

    def sleep(self):
        for worker in self.workers:
            worker.rank.sleep()

    def wake(self):
        for worker in self.workers:
            worker.rank.wake()

    def close(self):
        self.scheduler.close()
        while self.workers:
            self.workers.pop().rank.close()

    def step(self, after_layer=lambda layer: None):
        if self.is_idle():
            return
        scheduled = self.schedule()
        output = SimpleNamespace(num_scheduled_tokens=scheduled, preempted_req_ids=self.preempted)
        message, self.preempted = pickle.dumps(self.scheduler.build_step(output)), set()
        for worker in self.workers:
            worker.rank.begin_step(pickle.loads(message))
            try:
                for layer in worker.layers:
                    self.compute(worker, layer, scheduled)
                    worker.rank.layer_computed(str(layer))
                    after_layer(layer)
            except Exception:
                worker.rank.end_step(computed=False)
                raise
            worker.rank.end_step()
        for name, count in scheduled.items():
            self.advance(self.requests[name], count)
        for worker in self.workers:
            self.collect(worker.rank)
        self.spoil_unused_blocks()

    def find(self, outcome):
        return next(request for request in self.requests.values() if request.outcome is outcome)

    def schedule(self):
        scheduled, budget = {}, self.setup.step_tokens
        for name, request in self.requests.items():
            if request.state == "waiting" and budget:
                if (count := self.scheduler.tokens_to_load(request, 0)) is None:
                    continue
                self.allocate(request, count, count)
                request.state, request.num_computed_tokens = "loading" if count else "running", count
                tables = SimpleNamespace(get_block_ids=lambda name=name: self.get_block_ids(name))
                self.scheduler.on_allocated(request, tables, count)
            if request.state == "running" and budget:
                scheduled[name] = min(budget, len(request._all_token_ids) - request.num_computed_tokens)
                budget -= scheduled[name]
                self.allocate(
                    request, request.num_computed_tokens, request.num_computed_tokens + scheduled[name]
                )
        return scheduled

    def allocate(self, request, computed, tokens):
        for manager in self.managers:
            manager.allocate(request.request_id, computed, tokens)

    def free(self, request):
        for manager in self.managers:
            manager.free(request.request_id)

    def compute(self, worker, layer, scheduled):
        manager, tensors = self.managers[self.group_of[layer]], worker.layers[layer].tensors
        for name, count in scheduled.items():
            request = self.requests[name]
            where = tensors, manager.tables[name], manager.group.block_tokens
            start, tokens = request.num_computed_tokens, request._all_token_ids
            toy_model.compute(self.setup, layer, worker.tp_rank, *where, tokens, start, start + count)

    def advance(self, request, count):
        request.num_computed_tokens += count
        request.outcome.computed += count
        if request.num_computed_tokens == len(request._all_token_ids):
            request._all_token_ids.append(7)
            if len(request._all_token_ids) == request.num_prompt_tokens + request.max_tokens:
                self.finish(request, succeeded=True)

    def finish(self, request, succeeded):
        request.outcome.params = self.scheduler.finish(request, succeeded)
        request.outcome.ended = True
        if request.state != "loading":
            self.free(self.requests.pop(request.request_id))

    def collect(self, rank):
        ended = set()
        if loaded := rank.poll():
            self.loaded.update(loaded.loads)
            for name in loaded.failed_loads:
                self.requests[name].outcome.failed = True
            ended = {name for name in loaded.loads if self.loaded[name] == len(self.workers)}
        for request in map(self.requests.get, ended):
            request.state = "running"
            if request.outcome.ended:
                self.free(self.requests.pop(request.request_id))
            elif request.outcome.failed:
                self.finish(request, succeeded=False)
        self.scheduler.on_results(ended, rank.take_report())
        self.observed.update({name: sum(values) for name, values in (rank.take_observations() or {}).items()})

    def spoil_unused_blocks(self):
        """A block that is freed too early is then seen to be wrong."""
        for worker in self.workers:
            for number, layer in worker.layers.items():
                for tensor in layer.tensors:
                    tensor.reshape(self.setup.blocks, -1)[self.managers[self.group_of[number]].unused()] = -1
