"""The contenders that everyday.py times. Each does a `Job` in its own way."""

import time

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader


class Contender:
    """It imports its library as it is built, off the clock. `fit` and `evaluate` give the validation loss."""

    needs: tuple[str, ...] = ()
    trains = True
    draws_the_same_dropout = True

    def __init__(self, job):
        self.job, self.batch_losses = job, []

    def adam(self):
        return torch.optim.Adam(self.job.module.parameters(), lr=self.job.learning_rate)

    def notes(self):
        return {}


class PlainLoop(Contender):
    """The loop that one writes by hand, with a running loss and an accuracy or a mean absolute error."""

    def __init__(self, job):
        super().__init__(job)
        self.forward = job.module

    def fit(self):
        optimizer = self.adam()
        for _ in range(self.job.epochs):
            self.job.module.train()
            self.run(self.job.train, optimizer)
            # A DataLoader draws a seed even if it does not shuffle. torchfit's validation does not, so the
            # two would otherwise train on different batches from the second epoch on.
            with torch.random.fork_rng(devices=[]):
                loss = self.evaluate()
        return loss

    def evaluate(self):
        self.job.module.eval()
        with torch.no_grad():
            return self.run(self.job.validation)[0]

    def run(self, data, optimizer=None):
        total, score, rows = 0.0, 0.0, 0
        for step, (inputs, targets) in enumerate(self.batches(data, shuffle=optimizer is not None), 1):
            outputs, loss = self.outputs_and_loss(inputs, targets)
            if optimizer is not None:
                self.learn(loss, optimizer, step)
            total += loss.item() * len(targets)
            if self.job.is_regression:
                score += (outputs.detach() - targets).abs().sum().item()
            else:
                score += (outputs.argmax(1) == targets).sum().item()
            rows += len(targets)
            if self.job.logs_each_batch and optimizer is not None:
                self.batch_losses.append(total / rows)
        return total / rows, score / rows

    def learn(self, loss, optimizer, step):
        accumulation, clipnorm = self.job.accumulation, self.job.clipnorm
        (loss if accumulation == 1 else loss / accumulation).backward()
        if step % accumulation == 0:
            if clipnorm:
                nn.utils.clip_grad_norm_(self.job.module.parameters(), clipnorm)
            optimizer.step()
            optimizer.zero_grad()

    def batches(self, data, shuffle):
        if isinstance(data, DataLoader):
            for batch in data:
                yield (batch, batch.pop("labels")) if isinstance(batch, dict) else batch
            return
        inputs, targets = data
        size = self.job.batch_size
        if shuffle:
            # This is how a DataLoader's sampler shuffles, and so how torchfit does.
            generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
            parts = torch.randperm(len(targets), generator=generator).split(size)
        else:
            parts = (slice(start, start + size) for start in range(0, len(targets), size))
        for rows in parts:
            if isinstance(inputs, dict):
                yield {name: column[rows] for name, column in inputs.items()}, targets[rows]
            else:
                yield inputs[rows], targets[rows]

    def outputs_and_loss(self, inputs, targets):
        if self.job.has_own_loss:
            result = self.forward(**inputs, labels=targets)
            return result.logits, result.loss
        outputs = self.forward(inputs)
        loss = (self.job.loss or (F.mse_loss if self.job.is_regression else F.cross_entropy))(
            outputs, targets
        )
        return outputs, loss + self.job.regulariser(outputs) if self.job.regulariser else loss


class Compiled(PlainLoop):
    """The plain loop under `torch.compile`, which compiles on the clock, as each kind of call first comes."""

    draws_the_same_dropout = False

    def __init__(self, job):
        super().__init__(job)
        self.forward = torch.compile(job.module)


class OnnxRuntime(PlainLoop):
    """The plain loop around a session. Exporting the module and opening the session are its set-up."""

    needs = ("onnxruntime", "onnx", "onnxscript")
    trains = False

    def __init__(self, job):
        import onnxruntime
        import onnxscript  # noqa: F401  (The exporter would import it on the clock.)

        super().__init__(job)
        self.runtime = onnxruntime

    def evaluate(self):
        start = time.perf_counter()
        inputs, _ = next(self.batches(self.job.validation, shuffle=False))
        args, kwargs = ((), inputs) if isinstance(inputs, dict) else ((inputs,), {})
        # The exporter's default keeps the example's number of rows, which a last, shorter batch lacks.
        shapes = [{0: torch.export.Dim.DYNAMIC}] * (len(args) + len(kwargs))
        program = torch.onnx.export(
            self.job.module.eval(), args, kwargs=kwargs, dynamic_shapes=shapes, dynamo=True, verbose=False
        )
        options = self.runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = self.runtime.InferenceSession(
            program.model_proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        self.input_names = [entry.name for entry in self.session.get_inputs()]
        self.set_up = time.perf_counter() - start
        return super().evaluate()

    def outputs_and_loss(self, inputs, targets):
        inputs = inputs if isinstance(inputs, dict) else {self.input_names[0]: inputs}
        feed = {name: inputs[name].numpy() for name in self.input_names}
        logits = torch.from_numpy(self.session.run(None, feed)[0])
        return logits, F.cross_entropy(logits, targets)

    def notes(self):
        return {"set-up": self.set_up}


class Torchfit(Contender):
    def __init__(self, job):
        import torchfit  # here, so that the plain loop's process never loads it

        super().__init__(job)
        self.torchfit = torchfit

    def compile(self, **options):
        loss, metric = (
            ("mse", "mae") if self.job.is_regression else ("sparse_categorical_crossentropy", "accuracy")
        )
        regulariser = self.job.regulariser

        class Regularised(self.torchfit.Model):
            def compute_loss(self, x, y, y_pred, sample_weight=None):
                return super().compute_loss(x, y, y_pred, sample_weight) + regulariser(y_pred)

        self.model = (Regularised if regulariser else self.torchfit.Model)(self.job.module, "cpu")
        self.model.compile(
            loss=None if self.job.has_own_loss else self.job.loss or loss, metrics=[metric], **options
        )

    def callbacks(self):
        losses = self.batch_losses

        class LossLogger(self.torchfit.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                losses.append(logs["loss"])

        return [LossLogger()] if self.job.logs_each_batch else []

    def arguments(self, data):
        if isinstance(data, DataLoader):
            return {"x": data}
        return {"x": data[0], "y": data[1], "batch_size": self.job.batch_size}

    def fit(self):
        self.compile(
            optimizer=self.adam(),
            gradient_accumulation_steps=self.job.accumulation,
            global_clipnorm=self.job.clipnorm,
        )
        history = self.model.fit(
            **self.arguments(self.job.train),
            validation_data=self.job.validation,
            epochs=self.job.epochs,
            callbacks=self.callbacks(),
            verbose=0,
        )
        return history.history["val_loss"][-1]

    def evaluate(self):
        self.compile()
        return self.model.evaluate(**self.arguments(self.job.validation), verbose=0)[0]

    def notes(self):
        return {"plan": str(self.model.plan)}


CONTENDERS = {"plain": PlainLoop, "torchfit": Torchfit, "compiled": Compiled, "onnx": OnnxRuntime}
