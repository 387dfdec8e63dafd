class LowerTriangularMask:
    def add_bias(self, bias):
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias):
        self._bias = bias


class BlockDiagonalMask:
    def __init__(self, starts):
        self.starts = starts
