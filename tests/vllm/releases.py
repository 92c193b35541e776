"""The parts of vLLM that the engines here drive, and that differ between 0.32 and 0.36."""

import copy

import vllm
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker import utils as worker_utils

NEW = vllm.__version_tuple__[:2] >= (0, 36)

if NEW:
    from vllm.v1.core import kv_cache_planning
    from vllm.v1.worker.gpu import kv_connector as runner

    def attention_cache(window, **fields):
        spec = specs.AttentionSpec(**fields)
        if window:
            return managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
        return managers.FullAttentionManager.layer_config(spec)

    def cache_of(module, config):
        declared = module.get_kv_cache_config(config)
        return worker_utils.customize_layer_config(module.get_attn_backend(), declared, "layer")

    def plan(config, caches):
        """The scheduler's plan, and each rank's."""
        groups = kv_cache_planning.get_global_kv_cache_groups(config, caches)
        return kv_cache_planning.plan_kv_cache(config, caches, [1 << 30] * len(caches), groups)

    class Hooks:
        """Calls a rank's connector as vLLM's model runner does."""

        def __init__(self, config, plan, connector, views):
            self._active = runner.ActiveKVConnector(config, plan, views, None)

        def step(self, step, names, sampled, forward, drafts):
            """Returns a function that gives the step's output, once the engine collects it."""
            active = self._active
            active.handle_preemptions(step)
            if not step.total_num_scheduled_tokens:
                empty = copy.copy(active.no_forward(step))  # vLLM may share it among ranks.
                return lambda: empty
            active.pre_forward(step)
            forward()
            active.finish_forward()
            take = active.transfer_results_taker()
            output = ModelRunnerOutput(req_ids=names, sampled_token_ids=copy.deepcopy(sampled))
            output.kv_connector_output = active.post_forward(step.finished_req_ids, drafts)
            if drafts:
                active.finalize_step()
            return lambda: (take and take(output)) or output

else:
    from vllm.v1.worker import kv_connector_model_runner_mixin as runner

    def attention_cache(window, **fields):
        if window:
            return specs.SlidingWindowSpec(sliding_window=window, **fields)
        return specs.FullAttentionSpec(**fields)

    def cache_of(module, config):
        declared = module.get_kv_cache_spec(config)
        return worker_utils.customize_attention_spec(module.get_attn_backend(), declared)

    def plan(config, caches):
        plans = kv_cache_utils.get_kv_cache_configs(config, caches, [1 << 30] * len(caches))
        return kv_cache_utils.generate_scheduler_kv_cache_config(plans), plans

    class Hooks:
        def __init__(self, config, plan, connector, views):
            connector.register_kv_caches(views)
            self._connector = connector

        def step(self, step, names, sampled, forward, drafts):
            mixin = runner.KVConnectorModelRunnerMixin
            with mixin._get_kv_connector_output(step, drafts) as result:
                forward()
            if drafts:
                self._connector.wait_for_save()
                self._connector.clear_connector_metadata()
            places = {name: at for at, name in enumerate(names)}
            output = ModelRunnerOutput(names, places, sampled, kv_connector_output=result)
            return lambda: output


def as_vllms(layer):
    """A base class that declares its cache as that layer of vLLM's does."""
    name = "get_kv_cache_config" if NEW else "get_kv_cache_spec"
    return type(layer.__name__, (), {name: getattr(layer, name)})
