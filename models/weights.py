"""Making untrained models behave enough like trained ones to be worth comparing."""

from torch import nn


def lifelike(model):
    """Keep the signal alive through deep stacks, and give batch norms statistics that matter.

    With torch's defaults, a deep network's output is mostly its last bias, and a fresh batch norm
    does nothing: a wrong early layer would go unseen.
    """
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, a=0.5)
        elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            module.running_mean.normal_(std=0.2)
            module.running_var.uniform_(0.7, 1.4)
            nn.init.uniform_(module.weight, 0.8, 1.2)
            nn.init.normal_(module.bias, std=0.2)
    return model
