"""Learns one model type of transformers, and tries the cases on it."""

from dataclasses import astuple
from unittest import mock

import transformers
from torch import nn

from nbquant.checkpoint import _families
from nbquant.checkpoint._modules import tower_of
from tests.families import tiny
from tests.families.cases import ESSENTIAL, MAIN_FAMILIES, cases_for
from tests.families.facts import facts_of
from tests.families.loading import Source
from tests.families.runner import run_each


def run(folder):
    """The result and the facts of each model type."""
    # Weights are loaded anyway, and to initialize them on the meta device is slow.
    for module in (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd):
        module.reset_parameters = lambda self: None
    (memory := folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    types = list(dict.fromkeys([*MAIN_FAMILIES, *tiny.classes_by_type()]))
    results = run_each(
        lambda model_type, scratch: examine(model_type, scratch, memory),
        types,
        folder,
        warm_up=lambda scratch: examine("mixtral", scratch, scratch),
    )
    return results, {name: result["facts"] for name, result in results.items() if "facts" in result}


def examine(model_type, scratch, memory):
    """The type's facts, and with those in the table, the outcome of each case."""
    config = tiny.tiny_config(model_type)
    if config.model_type != model_type:
        raise LookupError(f"it is another name for {config.model_type}")
    facts, class_name = facts_of(model_type, config), tiny.classes_by_type()[model_type][0]
    source = Source(class_name, config, scratch / "source", memory)
    with _knowing(model_type, facts):
        cases = cases_for(source.default_layers())
    failures, other = _failing_ways(source, model_type, facts, cases), None
    # Only compressed modules are left, and those that are tied do not share their scales.
    if failures.keys() >= {"expanded", "plain layers"}:
        facts = facts_of(model_type, config, spares_shared=True)
        failures = _failing_ways(source, model_type, facts, cases)
    if _can_tie(class_name, config):
        flipped = tiny.with_tying(config, not tiny.is_tied(config))
        other = Source(class_name, flipped, scratch / "other", memory)
        with _knowing(model_type, facts | {"cannot": list(failures)}):
            if other.outcome_of(**cases["mixed embeddings"]).verdict == "wrong":
                failures |= _failing_ways(other, model_type, facts, cases)
    facts |= {"cannot": sorted(failures)} if failures else {}
    with _knowing(model_type, facts):
        names = cases if model_type in MAIN_FAMILIES else ESSENTIAL
        outcomes = {name: source.outcome_of(**cases[name]) for name in names}
        if other:
            outcomes["tied the other way"] = other.outcome_of(**cases["mixed embeddings"])
    if outcomes["int4"].detail == "unchecked":
        raise LookupError(f"{class_name} saves only a part of it, of a type that has no class")
    outcomes = {name: astuple(outcome) for name, outcome in outcomes.items()}
    return {"facts": facts, "failures": failures, "outcomes": outcomes}


def _knowing(model_type, facts):
    return mock.patch.dict(_families.table("transformers"), {model_type: facts})


def _can_tie(class_name, config):
    return getattr(transformers, class_name).can_generate() and hasattr(
        config, "tie_word_embeddings"
    )


def _failing_ways(source, model_type, facts, cases):
    """Each way in which the model does not load, as `_in_transformers` names it, and why."""
    failures = {}

    def attempt(way, options):
        with _knowing(model_type, facts | {"cannot": [] if way == "expanded" else ["expanded"]}):
            outcome = source.outcome_of(**options)
        if outcome.verdict == "wrong":
            failures[way] = outcome.detail
        return outcome.verdict

    attempt("expanded", cases["int4"])
    attempt("plain layers", cases["int8 activations"])
    attempt("packed layers", cases["mixed"])
    layers = source.default_layers() if "packed layers" in failures else []
    towers = set(filter(None, map(tower_of, layers)))
    if towers and attempt("packed layers", cases["mixed"] | {"ignore": towers}) == "right":
        failures["packed towers"] = failures.pop("packed layers")
    if "plain layers" not in failures:
        scheme = {"scheme": "fp8"} if failures.keys() & {"packed layers", "packed towers"} else {}
        attempt("plain embeddings", cases["mixed embeddings"] | scheme)
        if "packed towers" in failures:
            attempt("plain embeddings", cases["mixed embeddings"] | {"ignore": towers})
    return failures
