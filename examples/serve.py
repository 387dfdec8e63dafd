"""A text-to-video pipeline behind HTTP, on several devices: python examples/serve.py --devices 2

    curl -d '{"seed": 1, "width": 80}' http://127.0.0.1:8000/generate -o video.npy
    curl -X POST http://127.0.0.1:8000/cancel

It has no authentication, so it listens on loopback only.
"""

import argparse
import io
import json
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy
import torch

import surgery

#: Each option's default and largest value.
OPTIONS = {"seed": (0, 2**63), "height": (32, 256), "width": (80, 256), "num_inference_steps": (3, 1000)}
MOST_BODY_BYTES = 4096


def small_pipeline():
    """Each rank calls this. For real weights, return WanPipeline.from_pretrained(...)."""
    from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel

    torch.manual_seed(0)
    transformer = WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=16, freq_dim=16, ffn_dim=32, num_layers=2
    )
    vae = AutoencoderKLWan(base_dim=4, num_res_blocks=1)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    return WanPipeline(None, None, vae=vae.eval(), scheduler=scheduler, transformer=transformer.eval())


def generate(pipe, seed, **sizes):
    generator = torch.Generator().manual_seed(seed)
    prompt, negative = torch.randn(2, 1, 7, 16, generator=generator)  # in place of a text encoder's
    embeddings = {"prompt_embeds": prompt, "negative_prompt_embeds": negative}
    return pipe(**embeddings, **sizes, num_frames=5, generator=generator).frames[0]


class Handler(BaseHTTPRequestHandler):
    """Each request has a thread. Their calls of ``pipe`` queue."""

    def __init__(self, pipe, *args):
        self.pipe = pipe
        super().__init__(*args)

    def do_POST(self):
        try:
            if self.path == "/generate":
                numpy.save(file := io.BytesIO(), generate(self.pipe, **self.options()))
                self.reply(HTTPStatus.OK, file.getvalue(), "application/octet-stream")
            elif self.path == "/cancel":
                self.reply(HTTPStatus.OK, json.dumps(self.pipe.cancel()).encode())
            else:
                self.reply(HTTPStatus.NOT_FOUND, b"POST to /generate or /cancel")
        except ValueError as error:  # ours, or the pipeline's own
            self.reply(HTTPStatus.BAD_REQUEST, str(error).encode())
        except CancelledError:
            self.reply(HTTPStatus.CONFLICT, b"cancelled")
        except RuntimeError as error:  # if a rank has died, the next request starts them again
            self.log_error("%s", error)
            self.reply(HTTPStatus.INTERNAL_SERVER_ERROR, b"the request has failed")

    def options(self):
        if not 0 <= (length := int(self.headers.get("Content-Length", 0))) <= MOST_BODY_BYTES:
            raise ValueError(f"the body may have {MOST_BODY_BYTES} bytes")
        given = json.loads(self.rfile.read(length) or "{}")
        if not isinstance(given, dict) or not given.keys() <= OPTIONS.keys():
            raise ValueError(f"expected a JSON object with any of {', '.join(OPTIONS)}")
        for name, value in given.items():
            if type(value) is not int or not 0 <= value <= OPTIONS[name][1]:
                raise ValueError(f"{name} must be a whole number from 0 to {OPTIONS[name][1]}")
        return {name: given.get(name, default) for name, (default, _) in OPTIONS.items()}

    def reply(self, status, body, kind="text/plain; charset=utf-8"):
        with suppress(ConnectionError):  # the client has left
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", type=int, help="default: all")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    options = parser.parse_args()
    with (
        surgery.parallelize(small_pipeline, devices=options.devices) as pipe,
        ThreadingHTTPServer(("127.0.0.1", options.port), partial(Handler, pipe)) as server,
        suppress(KeyboardInterrupt),
    ):
        print(f"serving on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
