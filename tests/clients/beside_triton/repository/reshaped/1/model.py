import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        weight, matrix = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("weight", "matrix"))
        trace = pb_utils.Tensor("trace", weight * matrix.trace(axis1=1, axis2=2))
        return pb_utils.InferenceResponse([trace, pb_utils.Tensor("transposed", matrix.transpose(0, 2, 1))])
