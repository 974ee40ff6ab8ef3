import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        a, b, offset = (pb_utils.get_input_tensor_by_name(request, name) for name in ("a", "b", "offset"))
        difference = a.as_numpy() - b.as_numpy() + (0 if offset is None else offset.as_numpy())
        return pb_utils.InferenceResponse(output_tensors=[pb_utils.Tensor("difference", difference)])
