import pytest

from proxy.hosting.server_log import ServerLog, causes_among

CORRUPTED = (
    "llama_model_load: error loading model: tensor 'blk.25.ffn_down.weight' data is not within "
    "the file bounds, model is corrupted or incomplete"
)
LLAMA_ENDING = """\
0.00.065.931 E llama_model_load_from_file_impl: failed to load model
0.00.066.136 E common_fit_params: encountered an error while trying to fit params
0.00.101.230 E common_init_from_params: failed to load model '/m.gguf'
0.00.101.243 E srv    load_model: failed to load model, '/m.gguf'
0.00.101.265 I srv    operator(): operator(): cleaning up before exit...
0.00.102.206 E srv          main: exiting due to model loading error
"""
VLLM = """\
INFO 12-01 10:00:00 [config.py:1] generation_config.json does not exist
(EngineCore pid=7) ERROR 12-01 10:00:01 [core.py:9] Traceback (most recent call last):
(EngineCore pid=7) ERROR 12-01 10:00:01 [core.py:9]     raise ValueError(
(EngineCore pid=7) ERROR 12-01 10:00:01 [core.py:9] ValueError: 16 GiB of KV cache is needed
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.
"""


@pytest.mark.parametrize(
    ("output", "causes"),
    [
        (f"0.00.065.720 E {CORRUPTED}\n0.00.100.883 E {CORRUPTED}\n{LLAMA_ENDING}", [CORRUPTED]),
        (
            f"0.00.282.070 E V cache requires flash_attn\n{LLAMA_ENDING}",
            ["V cache requires flash_attn"],
        ),
        (
            "error loading model: missing tensor 'a'\nfailed to load model\nexiting due to error",
            ["error loading model: missing tensor 'a'"],
        ),
        (VLLM, ["ValueError: 16 GiB of KV cache is needed"]),
        ("one\ntwo\nthree\nfour", []),
        ("0.00.1.2 I srv: error_bars = 0\n0.00.1.3 W failed to find a cache", []),
    ],
)
def test_a_failure_leads_with_its_cause(output, causes):
    assert causes_among(output.splitlines()) == causes


def test_only_the_latest_output_is_kept():
    output = ServerLog()
    for number in range(5000):
        output.add(f"\x1b[31m{number}\x1b[0m")
    assert (output.after(4998), output.after(0)[0]) == (["4998", "4999"], "3000")
    for _ in range(100):
        output.add("x" * 8192)
    assert len(output.after(0)) == 32
