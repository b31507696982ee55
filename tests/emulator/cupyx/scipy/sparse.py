"""Containers only. As in CuPy, they hold no integers and take no NumPy array."""

import cupy
import numpy as np
import scipy.sparse


class spmatrix:
    ndim = 2

    def __init__(self, given, shape=None, dtype=None):
        if isinstance(given, np.ndarray):
            raise ValueError("Unsupported initializer format")
        if isinstance(given, spmatrix):
            given, shape = (given.data, given.indices, given.indptr), given.shape
        if not (isinstance(given, tuple) and len(given) == 3):
            host = self._host_type(given, dtype=dtype)
            given, shape = tuple(map(cupy.asarray, (host.data, host.indices, host.indptr))), host.shape
        if not all(isinstance(part, cupy.ndarray) for part in given):
            raise ValueError("data, indices, and indptr must be 1-D cupy arrays")
        self.data, self.indices, self.indptr = given
        self.shape, self.dtype, self.nnz = shape, self.data.dtype, len(self.data)
        if self.dtype not in (bool, np.float32, np.float64):
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")

    def get(self):
        return self._host_type((self.data.get(), self.indices.get(), self.indptr.get()), shape=self.shape)

    def copy(self):
        return type(self)(self.get())

    def __getitem__(self, key):
        return type(self)(self.get()[key])

    def tocsr(self, copy=False):
        return csr_matrix(self.get().tocsr())


class csr_matrix(spmatrix):
    format, _host_type = "csr", scipy.sparse.csr_matrix


class csc_matrix(spmatrix):
    format, _host_type = "csc", scipy.sparse.csc_matrix


class coo_matrix(spmatrix):
    """anndata imports the name."""


def issparse(matrix):
    return isinstance(matrix, spmatrix)


def vstack(blocks):
    return csr_matrix(scipy.sparse.vstack([block.get() for block in blocks]))


def hstack(blocks):
    return csr_matrix(scipy.sparse.hstack([block.get() for block in blocks]))
