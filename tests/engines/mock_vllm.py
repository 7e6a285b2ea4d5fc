"""A stand-in for `vllm serve` on loopback. It samples from a tiny model of its own, and takes weights both ways."""

import json
import queue
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests import tiny

VERSION = "0.35.0"
# A server fills what a request leaves out from its model's generation config.
DEFAULTS = {"temperature": 0.1, "top_k": 1, "ignore_eos": False}


class Refusal(Exception):
    """With an HTTP status."""


class MockServer:
    """routes: what answers each path, for a test to replace. calls: each (path, body) so far."""

    def __init__(self, folder, model=None, **settings):
        self.model = model or tiny.model(seed=9)
        self.model.config.save_pretrained(folder)
        self.settings = {
            **{"model": str(folder), "hf_config_path": None, "revision": None, "hf_overrides": {}},
            **{"dtype": "torch.float32", "max_model_len": 128, "logprobs_mode": "processed_logprobs"},
            **{"override_generation_config": {}, "skip_tokenizer_init": False},
        } | settings
        self.config = {"load_config": {"load_format": "auto"}, "weight_transfer_config": {"backend": "nccl"}}
        self.tokenizer = tiny.tokenizer()
        self.calls = []
        self.is_paused = False
        self.update = None  # the weights of the update that is open
        self.wire = queue.Queue()  # NCCL
        self.tokens = 0
        self.lock = threading.Lock()
        self.released = threading.Event()  # for a route that is to hang until the test ends
        self.routes = {
            "/health": lambda _: None,
            "/version": lambda _: {"version": VERSION},
            "/v1/models": lambda _: {"data": [{"id": "served"}]},
            "/server_info": lambda _: {"vllm_config": self.config | {"model_config": self.settings}},
            "/metrics": lambda _: f'vllm:generation_tokens_total{{engine="0"}} {self.tokens}.0\n',
            "/pause": lambda _: setattr(self, "is_paused", True),
            "/resume": lambda _: setattr(self, "is_paused", False),
            "/reset_prefix_cache": lambda _: {"success": True},
            "/reset_encoder_cache": lambda _: None,
            "/collective_rpc": self.reload,
            "/get_world_size": lambda _: {"world_size": 2},
            "/init_weight_transfer_engine": self.join,
            "/start_weight_update": self.start_update,
            "/update_weights": self.receive,
            "/finish_weight_update": self.finish_update,
            "/v1/completions": self.complete,
        }
        self.http = _Listener(("127.0.0.1", 0), _Handler)
        self.http.mock = self
        self.port = self.http.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.released.set()
        self.http.shutdown()
        self.http.server_close()

    def bodies(self, path):
        return [body for each, body in self.calls if each == path]

    def load(self, weights):
        assert self.is_paused
        assert weights.keys() == dict(self.model.named_parameters()).keys()
        self.model.load_state_dict(weights, strict=False)

    def reload(self, body):
        assert body["method"] == "reload_weights"
        files = Path(body["kwargs"]["weights_path"]).glob("*.safetensors")
        self.load({name: tensor for file in files for name, tensor in load_file(file).items()})

    def join(self, body):
        assert self.wire.get(timeout=60) == body["init_info"]

    def start_update(self, _):
        assert self.update is None, "an update is already active"
        self.update = {}

    def receive(self, body):
        info = body["update_info"]
        for name, dtype, shape in zip(info["names"], info["dtype_names"], info["shapes"], strict=True):
            self.update[name] = self.wire.get(timeout=60).view(getattr(torch, dtype)).view(shape)

    def finish_update(self, _):
        update, self.update = self.update, None
        self.load(update)

    def library(self):
        """The modules of vLLM that a trainer sends with. Only bytes cross, so the announced order is all there is."""

        def trainer_init(info):
            self.wire.put(info)
            return types.SimpleNamespace(
                group=types.SimpleNamespace(store="open"), destroy=lambda: self.calls.append(("destroy", None))
            )

        def producer(pairs, group, source, tensor_of):
            for pair in pairs:
                self.wire.put(tensor_of(pair).view(-1).view(torch.uint8).clone())

        package = "vllm.distributed.weight_transfer"
        return {
            "vllm": types.SimpleNamespace(__version__=VERSION),
            f"{package}.nccl_common": types.SimpleNamespace(trainer_init=trainer_init),
            f"{package}.packed_tensor": types.SimpleNamespace(packed_nccl_broadcast_producer=producer),
        }

    def complete(self, body):
        assert body["model"] == "served" and not self.is_paused
        with self.lock:
            choices = [self.choice(DEFAULTS | body, index) for index in range(body["n"])]
        return {"choices": choices, "usage": {}}

    @torch.no_grad()
    def choice(self, body, index):
        random = torch.Generator().manual_seed(body["seed"] + index)
        stop_ids = body["stop_token_ids"] + ([] if body["ignore_eos"] else [tiny.EOS])
        ids, logprobs, stop = [], [], None
        while len(ids) < body["max_tokens"] and stop is None:
            raw = self.model(torch.tensor([body["prompt"] + ids]), use_cache=False).logits[0, -1]
            logits = raw / body["temperature"]
            if body["top_k"]:
                logits = logits.masked_fill(logits < logits.topk(body["top_k"]).values[-1], -torch.inf)
            ids.append(int(logits.softmax(-1).multinomial(1, generator=random)))
            reported = raw if self.settings["logprobs_mode"] == "raw_logprobs" else logits
            logprobs.append(float(reported.log_softmax(-1)[ids[-1]]))
            strings = [string for string in body["stop"] if string in self.tokenizer.decode(ids)]
            stop = ids[-1] if ids[-1] in stop_ids else next(iter(strings), None)
        self.tokens += len(ids)
        return {
            **{"index": index, "token_ids": ids, "logprobs": {"token_logprobs": logprobs}},
            **{"finish_reason": "length" if stop is None else "stop", "stop_reason": stop},
        }


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A trainer that has given up closes its connections."""


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        mock = self.server.mock
        path = self.path.split("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        mock.calls.append((path, body))
        mock.authorization = self.headers.get("Authorization")
        try:
            status, reply = (200, mock.routes[path](body)) if path in mock.routes else (404, "Not Found")
        except ConnectionError:  # as if the process had died
            return
        except Refusal as refusal:
            status, reply = refusal.args[0], "refused"
        except Exception as error:
            status, reply = 500, repr(error)
        content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass
