"""The continual methods, one to a file."""

from foreseg.methods.base import Method
from foreseg.methods.baseline import Baseline
from foreseg.methods.closed_form import ClosedForm
from foreseg.methods.finetune import Finetune, Joint
from foreseg.methods.prelearn import Prelearn
from foreseg.methods.prelearn_stats import PrelearnStats

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (ClosedForm, PrelearnStats, Prelearn, Baseline, Finetune, Joint)
}
