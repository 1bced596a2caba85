"""Each product that is written for speed or for memory equals the plain one."""

import pytest
import torch
import torch.nn.functional as F

from kindling.device.kernels import matmul
from support import with_capabilities


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_added_strip_by_strip_equals_the_whole_one(dtype):
    torch.manual_seed(0)
    total = torch.randn(4500, 1024)  # Several strips, the last one short.
    left, right = torch.randint(-3, 4, (4500, 3)), torch.randint(-3, 4, (3, 1024))  # Exact in either type.
    expected = total + left @ right
    matmul.add_product(total, left.to(dtype), right.to(dtype))
    torch.testing.assert_close(total, expected)


@pytest.mark.parametrize("amd", [False, True])
@pytest.mark.parametrize("rows", [1, 2, matmul.FEW_ROWS, matmul.FEW_ROWS + 1])
def test_a_product_with_few_rows_equals_the_plain_one(rows, amd, monkeypatch):
    with_capabilities(monkeypatch, slow_vector_products=amd)
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(rows, 200), torch.randn(352, 200), torch.randn(352)
    expected = F.linear(inputs, weight, bias)
    with torch.no_grad():
        torch.testing.assert_close(matmul.linear(inputs, weight, bias), expected, atol=1e-4, rtol=1e-4)
