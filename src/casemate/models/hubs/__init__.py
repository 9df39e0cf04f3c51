"""Libraries of pretrained networks, by the prefix that names them."""

from casemate.models.hubs.base import Hub
from casemate.models.hubs.hf_image import HuggingFaceHub
from casemate.models.hubs.timm_hub import TimmHub
from casemate.models.hubs.torchvision_hub import TorchvisionHub

HUBS: dict[str, type[Hub]] = {"timm": TimmHub, "torchvision": TorchvisionHub, "hf": HuggingFaceHub}
