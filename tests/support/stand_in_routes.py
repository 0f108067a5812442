"""What both kinds of stand-in server keep and do, and the faults that they can play."""

import os
import threading
import time

import torch

from tests.support.stand_in_model import Refusal


class Routes:
    """A method serves the route of its name."""

    def __init__(self, model, faults, keys):
        self.model, self.faults, self.keys, self.lock = model, faults, keys, threading.Lock()
        self.version, self.adapters = "default", []
        self.requests, self.running, self.most_running, self.prompts = 0, 0, 0, []
        self.group, self.updating, self.paused, self.asleep = None, False, False, False
        self.turn = threading.Condition()

    def health(self):
        return {}

    def plant(self, **faults):
        self.faults.update(faults)
        return {}

    def statistics(self):
        return {"most_running": self.most_running, "prompts": self.prompts}

    def require(self, variable, authorization):
        if (key := self.keys.get(variable)) and authorization != f"Bearer {key}":
            raise Refusal(401, "Unauthorized")

    def set_paused(self, paused):
        with self.turn:
            self.paused = paused
            self.model.decoder.clear()
            self.turn.notify_all()
        return {}

    def set_asleep(self, asleep):
        """A real server's weights are then garbage."""
        if self.faults.get("exit_at_sleep") and self.requests > 4:
            os._exit(1)
        if asleep and self.faults.get("refuse_sleep") and self.requests > 4:
            raise Refusal(400, "the memory was not released")
        self.asleep = asleep
        print("sleep" if asleep else "wake", flush=True)
        for parameter in self.model.decoder.model.parameters() if asleep else ():
            parameter.data.zero_()
        return {}

    def take_weights(self):
        assert self.paused, "the weights changed under running requests and their cache"
        assert not self.asleep, "weights came to a server that sleeps"
        if self.faults.get("exit_in_update"):
            os._exit(1)

    def sample(self, ids, limit, settings, seed):
        """The ids, their logprobs, why they ended, and the weights that sampled each."""
        with self.lock:
            self.requests += 1
            number, self.running = self.requests, self.running + 1
            self.most_running = max(self.most_running, self.running)
            self.prompts.append(ids)
        try:
            if number > self.faults.get("exit_after", number):
                os._exit(1)
            if number > self.faults.get("silent_after", number):
                time.sleep(600)
            time.sleep(self.faults.get("delay", 0))
            if number == self.faults.get("error_at"):
                raise Refusal(500, "EngineCore encountered an issue")
            if number == self.faults.get("abort_at"):
                return [7], [-1.0], "abort", []
            self.model.check(ids, limit, settings)
            new, logprobs, spans = [], [], []
            while len(new) < limit:
                time.sleep(self.faults.get("token_delay", 0))
                with self.turn:
                    self.turn.wait_for(lambda: not self.paused)
                    assert not self.updating, "sampled from half-updated weights"
                    assert not self.asleep, "sampled while asleep"
                    token, logprob = self.model.next_token(
                        ids + new, settings["temperature"], seed, self.faults.get("untempered")
                    )
                    spans.append({"version": self.version, "start": len(new), "end": len(new) + 1})
                new.append(token)
                logprobs.append(logprob)
                if token in settings["stop_token_ids"]:
                    return new, logprobs, "stop", spans
            return new, logprobs, "length", spans
        finally:
            with self.lock:
                self.running -= 1

    def receive(self, names, dtypes, shapes, broadcast):
        if not self.updating or self.faults.get("refuse_weights"):
            raise Refusal(400, "weights must come between the start and the end of an update")
        self.take_weights()
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
            try:
                broadcast(tensor := torch.empty(shape, dtype=getattr(torch, dtype)))
            except RuntimeError as error:
                raise Refusal(400, f"Failed to receive weights: {error}") from error
            self.model.take([(name, tensor)])
