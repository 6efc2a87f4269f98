from unittest import mock

import pytest
import torch

from cst_d2.utils.devices import to_device


@pytest.mark.parametrize(("device", "waits"), [("cuda", False), (torch.device("cuda:1"), False), ("mps", True)])
def test_only_a_copy_to_cuda_is_not_waited_for(device, waits):
    tensor = mock.Mock()
    to_device(tensor, device)
    tensor.to.assert_called_once_with(device, non_blocking=not waits)
