"""Tells the program's own functions from libraries' in a trace, which has cut the folders off their paths."""

import re
import sys

from rankwise._common.stacks import is_users

_FRAME = re.compile(r"(.{1,500}?)\((\d{1,9})\): (.{1,200})")
_LIBRARIES = sys.stdlib_module_names | set(
    """
    IPython PIL _pytest accelerate albumentations apex bitsandbytes causal_conv1d clearml click colossalai
    comet_ml composer cv2 datasets debugpy deepspeed diffusers einops fairscale fbgemm_gpu filelock fire
    flash_attn flashinfer fsspec functorch google h5py habana_frameworks huggingface_hub hydra ignite
    intel_extension_for_pytorch ipykernel ipykernel_launcher kornia librosa liger_kernel lightning
    lightning_fabric lightning_utilities loguru mamba_ssm mlflow mmcv mmengine monai networkx numba numpy
    omegaconf optimum optree packaging pandas peft pluggy psutil pyarrow pydantic pytest pytorch_lightning
    rankwise ray requests rich safetensors scipy sentry_sdk sglang sklearn soundfile streaming submitit sympy
    tensorboard tensorboardX tensordict timm tokenizers torch torch_geometric torchao torchaudio torchdata
    torchmetrics torchrec torchvision tornado tqdm traitlets transformer_engine transformers triton trl typer
    typing_extensions urllib3 vllm wandb webdataset wrapt xformers zmq
    """.split()  # noqa: SIM905
)


def users_frame(text: str) -> str:
    """`train.py:5 in step` for torch's `train.py(5): step`; empty if it is no frame of the program's own."""
    found = _FRAME.fullmatch(text)
    if not found or found[1].startswith("<") or not is_users(found[1]):
        return ""
    is_library = found[1].partition("/")[0].removesuffix(".py") in _LIBRARIES
    return "" if is_library else f"{found[1]}:{found[2]} in {found[3]}"


def innermost_in(stack: str) -> str:
    """Up to 2022, each operator had its whole stack, innermost first."""
    return next(filter(None, map(users_frame, stack.split(";"))), "")
