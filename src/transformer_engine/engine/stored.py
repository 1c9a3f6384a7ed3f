"""What the engine knows of quantized tensors, whose public classes build on this one."""

from torch import Tensor

from ..kernels.formats import Encoded, Want


class Stored(Tensor):
    """A tensor that holds encoded bytes. Its matrix has all but the last dimension as rows."""

    def decode(self) -> Tensor:
        """The matrix in this tensor's dtype, as a plain tensor outside autograd."""
        raise NotImplementedError

    def encoded_as(self, want: Want) -> Encoded | None:
        """The matrix as `want` asks, if that follows from the stored bytes with no new rounding."""
        raise NotImplementedError
