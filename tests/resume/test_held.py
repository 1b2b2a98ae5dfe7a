"""Optimizers, schedulers and networks that a subclass of Model holds itself."""

import pytest
import torch
from torch import nn

import torchfit
from tests.resume.scenarios import Crash, X, after_step
from torchfit.callbacks import BackupAndRestore


class Adversarial(torchfit.Model):
    def __init__(self, seed, rate=0.05, kind=torch.optim.Adam):
        torch.manual_seed(seed)
        super().__init__(nn.Linear(4, 4), device="cpu")
        self.critic, self.scale = nn.Linear(4, 1), torch.ones((), requires_grad=True)
        self.optimizers = {
            "maker": torch.optim.Adam([*self.module.parameters(), self.scale], rate),
            "critic": kind(self.critic.parameters(), rate),
        }
        self._decays = [torch.optim.lr_scheduler.StepLR(one, 3, 0.5) for one in self.optimizers.values()]
        self.compile()

    def train_step(self, real):
        for name, sign in (("critic", 1), ("maker", -1)):
            fake = self.module(torch.randn_like(real)) * self.scale
            loss = sign * (self.critic(fake).tanh() - self.critic(real).tanh()).mean()
            self.optimizers[name].zero_grad()
            loss.backward()
            self.optimizers[name].step()
        for decay in self._decays:
            decay.step()
        return {"loss": loss}

    def trained(self, *callbacks):
        history = self.fit(X, batch_size=8, epochs=2, verbose=0, callbacks=list(callbacks)).history
        return history, [one.tolist() for one in (self.module.weight, self.critic.weight, self.scale)]


@pytest.mark.parametrize("save_freq", ["epoch", 1])
def test_a_resumed_run_ends_on_the_same_bits(tmp_path, save_freq):
    with pytest.raises(Crash):
        Adversarial(0).trained(BackupAndRestore(tmp_path, save_freq), after_step(8))
    assert Adversarial(1).trained(BackupAndRestore(tmp_path, save_freq)) == Adversarial(0).trained()


def test_a_backup_with_another_rate_is_refused(tmp_path):
    with pytest.raises(Crash):
        Adversarial(0).trained(BackupAndRestore(tmp_path), after_step(8))
    with pytest.raises(ValueError, match=r"\['maker'\] \(Adam\) lr was 0.05, and is now 0.01"):
        Adversarial(0, rate=0.01).trained(BackupAndRestore(tmp_path))


def test_a_loaded_model_trains_on_as_the_saved_one_does(tmp_path):
    saved, loaded, results = Adversarial(0), Adversarial(1), []
    saved.trained()
    saved.save(tmp_path / "gan.pt")
    loaded.load(tmp_path / "gan.pt")
    for model in (saved, loaded):
        torch.manual_seed(2)
        results.append(model.trained())
    assert results[0] == results[1]


def test_a_file_with_other_optimizers_changes_nothing(tmp_path):
    Adversarial(0).save(tmp_path / "gan.pt")
    other = Adversarial(1, kind=torch.optim.SGD)
    with pytest.raises(ValueError, match=r"\['critic'\] \(Adam\).*\['critic'\] \(SGD\)"):
        other.load(tmp_path / "gan.pt")
    torch.manual_seed(1)
    assert other.module.weight.equal(nn.Linear(4, 4).weight)
