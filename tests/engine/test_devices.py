"""Each rank's architecture, on a generated sysfs and under vLLM's own platform classes."""

import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from anycard.checkpoint.headers import Tensor
from anycard_engine.hardware import radeons
from support import jobs
from support.sysfs import Machine


def mixed_machine(folder):
    """A 7900 XTX, an R9700 and an integrated GPU. HIP's order is not the bus's."""
    machine = Machine(folder).radeon_igpu(node=10).radeon(node=1)
    machine.radeon("1002:7551", 120001, node=2)
    with (folder / radeons.TOPOLOGY / "2/properties").open("a") as properties:
        properties.write(f"unique_id {0x0123456789ABCDEF}\n")
    return folder


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, "gfx1100 gfx1201 gfx1036"),
        ({"HIP_VISIBLE_DEVICES": ""}, "gfx1100 gfx1201 gfx1036"),
        ({"HIP_VISIBLE_DEVICES": "1, 0"}, "gfx1201 gfx1100"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, "gfx1201"),
        ({"ROCR_VISIBLE_DEVICES": "2,1", "HIP_VISIBLE_DEVICES": "1"}, "gfx1201"),
        ({"ROCR_VISIBLE_DEVICES": "GPU-0123456789ABCDEF"}, "gfx1201"),
        ({"HIP_VISIBLE_DEVICES": "1,7,0"}, "gfx1201"),
        ({"HIP_VISIBLE_DEVICES": "-1"}, ""),
        ({"HIP_VISIBLE_DEVICES": "2", "HSA_OVERRIDE_GFX_VERSION": "10.3.0"}, "gfx1030"),
    ],
)
def test_masks_choose_among_the_radeons(tmp_path, env, expected):
    found = radeons.visible(env, mixed_machine(tmp_path))
    assert [radeon.architecture for radeon in found] == expected.split()


def test_a_container_counts_only_the_devices_that_it_was_given(tmp_path):
    (mixed_machine(tmp_path) / "dev/dri/renderD129").unlink()
    [found] = radeons.visible({"HIP_VISIBLE_DEVICES": "0"}, tmp_path)
    assert found.architecture == "gfx1201"


def _use_topology(folder):
    importlib.reload(radeons)  # The stand-in hides the topology.
    radeons.ROOT = mixed_machine(folder)


def imported_with(folder, mask):
    """What vLLM and the planner believe, where amdsmi lists the 7900 XTX first."""
    from anycard_engine.lowering import kernel_choice

    _use_topology(folder)
    os.environ["HIP_VISIBLE_DEVICES"] = mask
    with mock.patch.object(torch.cuda, "get_device_properties") as starts_hip:
        rocm = importlib.reload(sys.modules["vllm.platforms.rocm"])
    return rocm._GCN_ARCH, kernel_choice.card().linear[0].name, starts_hip.called


def _properties(own):
    if own.startswith("gfx"):
        return SimpleNamespace(gcnArchName=f"{own}:sramecc-:xnack-")
    return SimpleNamespace(major=int(own[3:-1]), minor=int(own[-1]))


class WentOn(Exception):
    pass


def worker_on(_folder, own, assumed, quantization):
    """How far vLLM's worker gets on a second device of the architecture `own`."""
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.worker.gpu_worker import Worker

    from anycard.errors import AnycardError

    platform = type(current_platform)
    if own.startswith("gfx"):
        sys.modules["vllm.platforms.rocm"]._GCN_ARCH = assumed
    else:
        first = _properties(assumed)
        platform.get_device_capability = lambda *_: DeviceCapability(first.major, first.minor)
    platform.check_if_supports_dtype = mock.Mock(side_effect=WentOn)
    worker = mock.MagicMock()
    worker.device_config.device_type = "cuda"
    worker.parallel_config.get_local_gpu_index.return_value = 1
    worker.parallel_config.assigned_physical_gpu_ids = None
    if quantization:  # Only the config's class and the types of the tensors matter.
        from anycard_engine.lowering.checkpoint_layers import CheckpointLayers

        config = object.__new__(get_quantization_config(quantization))
        codes = Tensor("F8_E4M3" if quantization == "fp8" else "I32", (8, 8))
        config.checkpoint_layers = CheckpointLayers({"quant_method": quantization}, {"a.b": codes})
        worker.vllm_config.quant_config = config
    else:
        worker.vllm_config.quant_config = None
    with (
        mock.patch.multiple(torch.accelerator, device_count=lambda: 2, set_device_index=str),
        mock.patch.object(torch.cuda, "get_device_properties", lambda _: _properties(own)),
    ):
        try:
            Worker.init_device(worker)
        except WentOn:
            return "goes on"
        except AnycardError as error:
            return str(error)


def stored_for(folder):
    """Two cards of one name, and timings that were stored under that name alone."""
    import hashlib

    from anycard.plan import kernel_timings
    from anycard_engine.lowering import autotuned
    from anycard_engine.selftest import fingerprint
    from anycard_engine.verify import report

    os.environ |= {"VLLM_CACHE_ROOT": str(folder), "HIP_VISIBLE_DEVICES": "2,0"}
    owns = {"cuda:0": "gfx1100", "cuda:1": "gfx1201"}
    with mock.patch.multiple(
        torch.cuda,
        get_device_name=lambda _: "AMD Radeon Graphics",
        get_device_properties=lambda device: _properties(owns[device]),
    ):
        found = {
            "fingerprints": {fingerprint.fingerprint(device) for device in owns},
            "files": set(),
        }
        for device in owns:
            fingerprint.device = lambda device=device: device
            found["files"].add(autotuned.file())
        # The facts that named a file of timings in the first release, in their order.
        facts = fingerprint.describe(device)
        names = ("card", "linux", "nvidia", "amdgpu", "xe", "vllm", "torch", "triton")
        by_name = {name: facts[name] for name in names if name in facts}
        card_id = hashlib.sha256(repr(by_name).encode()).hexdigest()[:16]
        kernel_timings.add(
            kernel_timings.file_of(folder, card_id), {"kept": "Earlier", "again": "Earlier"}
        )
        kernel_timings.add(autotuned.file(), {"again": "Later"})
        found["winners"] = autotuned._winners()
        with mock.patch.object(report.parallel, "WorkerProcess") as prover:
            prover.return_value.attempt.return_value = report.NOT_OFFERED
            report.check_card("cuda:1", is_among_others=True)
    found["prover"] = prover.call_args.args
    found["tried"] = {call.args[0].kernel for call in prover.return_value.attempt.call_args_list}
    return found


# A rank's own architecture, that of the first device, the quantization, and whether it goes on.
RADEONS = [
    ("gfx1100", "gfx1100", "awq", True),
    ("gfx1200", "gfx1201", "awq", True),
    ("gfx1100", "gfx1101", "awq", True),
    ("gfx1201", "gfx1100", None, True),
    ("gfx1201", "gfx1100", "awq", False),
    ("gfx1101", "gfx1100", "awq", False),
    ("gfx1100", "gfx1201", None, False),
    ("gfx1036", "gfx1100", None, False),
]
NVIDIA = [
    ("sm_90", "sm_90", "fp8", True),
    ("sm_120", "sm_86", "fp8", True),
    ("sm_86", "sm_120", None, True),
    ("sm_86", "sm_120", "awq", True),
    ("sm_86", "sm_89", "fp8", False),
    ("sm_75", "sm_86", None, False),
    ("sm_120", "sm_90", None, False),
]


@pytest.fixture(scope="module")
def on_rocm():
    work = [(imported_with, ("0",)), (imported_with, ("1",)), (stored_for, ())]
    return jobs.run(work + [(worker_on, case[:3]) for case in RADEONS], "gfx1100")


def test_vllm_takes_the_visible_radeons_architecture(on_rocm):
    assert on_rocm[:2] == [("gfx1100", "RDNA3W4A16", False), ("gfx1201", "RDNAHybridW4A16", False)]


def test_cards_of_one_name_share_no_trials_or_timings(on_rocm):
    found = on_rocm[2]
    assert len(found.get("fingerprints", ())) == len(found.get("files", ())) == 2, found
    assert found["winners"] == {"kept": "Earlier", "again": "Later"}


def test_verify_tries_each_kind_of_card_on_its_own_kernels(on_rocm):
    found = on_rocm[2]
    alone = {"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "0"}
    assert found["prover"] == ("cuda:0", alone | {"OMP_NUM_THREADS": "1"})
    assert "RDNAHybridW4A16" in found["tried"] and "RDNA3W4A16" not in found["tried"]


def test_a_worker_refuses_kernels_that_its_card_cannot_run(on_rocm):
    on_cuda = jobs.run([(worker_on, case[:3]) for case in NVIDIA], "sm_120")
    for (own, assumed, *_, goes_on), said in zip(
        RADEONS + NVIDIA, on_rocm[3:] + on_cuda, strict=True
    ):
        if goes_on:
            assert said == "goes on"
        else:
            assert f"GPU 1 is {own}," in said and f"which is {assumed}" in said, said
            assert "_VISIBLE_DEVICES" in said and "\n" not in said
