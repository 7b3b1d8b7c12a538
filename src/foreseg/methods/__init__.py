"""The continual methods, one to a file."""

from foreseg.methods.base import Method
from foreseg.methods.baseline import Baseline
from foreseg.methods.finetune import Finetune, Joint
from foreseg.methods.prelearn import Prelearn

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Prelearn, Baseline, Finetune, Joint)
}
