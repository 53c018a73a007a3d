"""What is known of one model on each of its backends. Reading it asks no server anything."""

from proxy.chat.templates.facts import Situation
from proxy.core.jsonio import Json
from proxy.fleet.catalog import Model, Target


def _template(model: Model, target: Target) -> Json | None:
    template = target.template
    allowed = model.settings.repair
    if not template.is_examined:
        return None
    cures = {
        trait: [quirk.repair for quirk in template.quirks if trait in quirk.traits]
        for trait in template.left_out
    }
    return {
        "leaves_out": [
            {
                "part": trait,
                "repairs": repairs,
                "is_repaired": bool(repairs) and allowed.issuperset(repairs),
            }
            for trait, repairs in cures.items()
        ],
        "keeps_reasoning": template.keeps_reasoning,
        "keeps_earlier_reasoning": template.keeps_earlier_reasoning,
        "opens_thought": template.opens_thought(Situation(None), model.settings.reasoning.markers),
        "has_thinking_switch": template.has_switch,
        "switch_changes_start": template.switch_changes_start,
    }


def model_facts(model: Model) -> Json:
    return {
        "name": model.name,
        "allowed_repairs": sorted(model.settings.repair),
        "backends": [
            {
                "name": target.backend.name,
                "engine": target.engine.name,
                "window": target.window,
                "cap": target.cap,
                "reports_slots": target.backend.reports_slots,
                "continues_thoughts": target.can_continue(thinking=True),
                "template": _template(model, target),
            }
            for target in model.targets
        ],
    }
