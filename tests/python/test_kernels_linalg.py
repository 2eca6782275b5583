import pytest
import torch
from decomposing import check, exported
from torch import linalg
from torch.export import Dim

import ingot


def matrices(*shape):
    return torch.randn(shape, dtype=torch.float64)


def positive(*shape):
    a = matrices(*shape)
    return a @ a.mT + torch.eye(shape[-1])


@pytest.mark.parametrize("n", [3, 64])
def test_square_matrices(n):
    a, b = matrices(2, n, n), matrices(3, 1, n, 40)
    check(linalg.inv, a)
    check(linalg.slogdet, a)
    check(linalg.solve, a, b)
    check(linalg.cholesky, positive(2, n, n), upper=True)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("flag", [False, True])
def test_each_side_and_triangle(left, flag):
    a, b = matrices(2, 7, 7), matrices(2, 7, 7)
    check(linalg.lu_solve, *linalg.lu_factor(a), b, left=left, adjoint=flag)
    check(linalg.solve_triangular, a, b, left=left, upper=flag)


@pytest.mark.parametrize("shape", [(5, 8), (8, 5)])
def test_lu_of_oblong_matrices(shape):
    check(linalg.lu_factor, matrices(*shape))


def test_info_names_the_step_that_failed():
    a = positive(3, 5, 5)
    a[1, :, 2] = a[1, 2] = 0
    check(linalg.lu_factor_ex, a)
    check(lambda x: linalg.cholesky_ex(x).info, a)


def test_sizes_vary_and_a_singular_matrix_is_an_error(tmp_path, device):
    shapes = ({0: Dim("batch", min=2, max=100), **dict.fromkeys((1, 2), Dim("n", min=2, max=8))},)
    model = exported(lambda a: (a.inverse(), a.det()), (matrices(3, 4, 4),), shapes, device, tmp_path)
    with pytest.raises(ingot.InputError, match=r"test_kernels_linalg.py:\d+.*a matrix is singular"):
        model(torch.zeros(2, 3, 3, dtype=torch.float64))
    a = matrices(9, 7, 7)
    torch.testing.assert_close(model(a), (a.inverse(), a.det()))


def test_large_matrices_are_left_to_host_ops(tmp_path):
    with pytest.raises(ingot.ExportError, match="linalg_inv_ex"):
        exported(lambda a: a.inverse(), (matrices(65, 65),), None, "cpu", tmp_path)
    a = matrices(65, 65)
    path = tmp_path / "model.ingot"
    ingot.export(lambda a: a.inverse() * 2, (a,), path, targets=["cpu"], host_ops=["aten::linalg_inv_ex"])
    torch.testing.assert_close(ingot.load(path, "cpu", host_ops=["aten::linalg_inv_ex"])(a), a.inverse() * 2)
