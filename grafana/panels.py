"""What the dashboard shows: its rows, their panels and their queries."""

from dataclasses import dataclass

# Each metric takes the filters for the labels that it has.
MODEL, BACKEND = 'model=~"$model"', 'backend=~"$backend"'
ROUTE = f"{MODEL}, {BACKEND}"
CALLER = f'{ROUTE}, client=~"$client"'


@dataclass(frozen=True)
class Panel:
    title: str
    about: str
    unit: str
    queries: dict[str, str]  # by legend
    kind: str = "timeseries"
    words: tuple[str, str] | None = None  # for the values 0 and 1


def rate(metric: str, labels: str, by: str) -> str:
    return f"sum by ({by}) (rate(turnout_{metric}{{{labels}}}[$__rate_interval]))"


def percentiles(metric: str) -> dict[str, str]:
    buckets = rate(f"{metric}_bucket", ROUTE, "le, model")
    return {f"{{{{model}}}} p{p}": f"histogram_quantile({p / 100}, {buckets})" for p in (50, 95)}


def output_by(label: str) -> Panel:
    query = rate("completion_tokens_total", CALLER, label)
    title = f"Output by {label}"
    return Panel(title, "Reasoning included.", "suffix: tok/s", {f"{{{{{label}}}}}": query})


def used_by_client(title: str, metric: str) -> Panel:
    query = f"sum by (client) (increase(turnout_{metric}{{{CALLER}}}[$__range]))"
    about = "Over the chosen time. `turnout usage` has the exact figures."
    return Panel(title, about, "short", {"{{client}}": query}, "bargauge")


def per_minute(title: str, about: str, metric: str, labels: str, *by: str) -> Panel:
    legend = " ".join(f"{{{{{label}}}}}" for label in by)
    return Panel(title, about, "cpm", {legend: f"60 * {rate(metric, labels, ', '.join(by))}"})


def switch(title: str, about: str, legend: str, query: str, off: str, on: str) -> Panel:
    return Panel(title, about, "none", {legend: query}, "stat", (off, on))


# Replicas read the same cards, so their readings must not be added up.
FREE, TOTAL = (
    f'max by (gpu) (turnout_gpu_memory_{n}_bytes{{gpu=~"$gpu"}})' for n in ("free", "total")
)
CACHED, PROMPT = (rate(f"{n}_tokens_total", CALLER, "backend") for n in ("cached", "prompt"))
REPAIRS = rate("repairs_total", MODEL, "model, kind")
LOOPS = f'label_replace({rate("loops_total", MODEL, "model")}, "kind", "loop", "", "")'
CLIENT = 'client=~"$client"'
# Each replica reports what the whole cluster has used of a limit.
USED, ALLOWED = (
    f"max by (client, kind, period) (turnout_client_{name}{{{CLIENT}}})"
    for name in ("limit_used", "limit")
)
CUT_OFF = "(count(turnout_cluster_connected == 0) or vector(0))"
ENABLED = f"turnout_backend_enabled{{{BACKEND}}}"

ROWS: dict[str, list[Panel]] = {
    "Is it up?": [
        switch(
            *("Turnout", "Whether Prometheus can scrape any replica."),
            *("proxy", "count(turnout_config_valid) > bool 0 or vector(0)", "Down", "Up"),
        ),
        switch(
            *("Backends", "Enabled backends. One that starts on demand is off until it is needed."),
            *("{{backend}}", f"min by (backend) (turnout_backend_up and {ENABLED} == 1)"),
            *("Not serving", "Up"),
        ),
        switch(
            *("Config", "While the saved file is rejected, the previous config keeps serving."),
            *("config", "min(turnout_config_valid)", "Rejected", "Applied"),
        ),
        Panel(
            *("Replicas", "Those that are scraped, less any that have lost Valkey.", "short"),
            {"replicas": f"count(turnout_config_valid) - {CUT_OFF}"},
        ),
        per_minute("Requests", "By how they ended.", "requests_total", CALLER, "outcome"),
    ],
    "How many tokens a second?": [*map(output_by, ("model", "backend", "client"))],
    "Who uses how much?": [
        used_by_client("Requests by client", "requests_total"),
        used_by_client("Prompt tokens by client", "prompt_tokens_total"),
        used_by_client("Output tokens by client", "completion_tokens_total"),
        Panel(
            *("Limits used", "At 100%, a client is refused.", "percentunit"),
            {"{{client}}: {{kind}} per {{period}}": f"{USED} / {ALLOWED}"},
        ),
    ],
    "How long to the first token and the first answer?": [
        Panel("First token", "From arrival.", "s", percentiles("time_to_first_token_seconds")),
        Panel(
            "First answer", "After the thinking.", "s", percentiles("time_to_first_answer_seconds")
        ),
        Panel("Each later token", "In streams.", "s", percentiles("time_per_output_token_seconds")),
    ],
    "Who is queueing?": [
        Panel(
            *("Waiting by model", "Requests that wait for a slot or a start.", "short"),
            {"{{model}}": f"sum by (model) (turnout_queue_depth{{{MODEL}}})"},
        ),
        Panel(
            *("Waiting by client", "The same requests, by whose they are.", "short"),
            {"{{client}}": f"sum by (client) (turnout_client_queue_depth{{{CLIENT}}})"},
        ),
        Panel("Time in the queue", "Until a slot.", "s", percentiles("queue_wait_seconds")),
        Panel(
            *("Running", "Requests that hold a slot.", "short"),
            {"{{backend}}": f"sum by (backend) (turnout_requests_in_flight{{{BACKEND}}})"},
        ),
    ],
    "Do requests go to the right place?": [
        Panel(
            *("Cached share", "Of prompt tokens, where the engine reports it.", "percentunit"),
            {"{{backend}}": f"{CACHED} / {PROMPT}"},
        ),
        Panel(
            *("Prediction error", "The difference over the greater of the two times."),
            *("percentunit", percentiles("prediction_error_ratio")),
        ),
    ],
    "Are prompts read twice?": [
        per_minute(
            *("Tokens read again", "A client waited for these. Its timeline names the setting."),
            *("reread_tokens_total", MODEL, "model", "reason"),
        ),
        per_minute(
            *("Tokens read ahead", "An idle engine read these before the next turn came."),
            *("read_ahead_tokens_total", ROUTE, "model", "backend"),
        ),
    ],
    "How full is each card?": [
        Panel(
            *("Memory in use", "Engines fill their card on purpose.", "percentunit"),
            *({"{{gpu}}": f"1 - {FREE} / {TOTAL}"}, "bargauge"),
        ),
        Panel("Free memory", "As the driver reports it.", "bytes", {"{{gpu}}": FREE}),
    ],
    "How often was something rescued, repaired or capped?": [
        per_minute(
            *("Replies with no answer", "By what was done. `keep` means left empty."),
            *("empty_replies_total", MODEL, "model", "action"),
        ),
        Panel(
            *("Repairs", "By name. `loop` is a stream that was stopped.", "cpm"),
            {"{{model}} {{kind}}": f"60 * ({REPAIRS} or {LOOPS})"},
        ),
        per_minute(
            *("Requests changed for their size", "Clamped, truncated, rerouted or rejected."),
            *("context_actions_total", MODEL, "model", "action"),
        ),
        Panel(
            "Window used", "Prompt and output.", "percentunit", percentiles("context_used_ratio")
        ),
    ],
    "What does asking again cost?": [
        *(
            per_minute(
                *(title, "For an answer, or for a call that can be used."),
                *(f"follow_up{metric}_total", MODEL, "model", "reason"),
            )
            for title, metric in (
                ("Second requests", "s"),
                ("Their output tokens", "_tokens"),
                ("Their seconds", "_seconds"),
            )
        ),
        per_minute(
            *("Thoughts ended by a budget", "By llama.cpp or by Turnout."),
            *("over_budget_total", MODEL, "model"),
        ),
    ],
}
