"""Declares an optional input of each datatype, and reverses the rows of those that it gets."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        for datatype in sorted(pb_utils.TRITON_STRING_TO_NUMPY):
            name = datatype.removeprefix("TYPE_")
            config.add_input({"name": name, "data_type": datatype, "dims": [-1], "optional": True})
            config.add_output({"name": f"{name}_out", "data_type": datatype, "dims": [-1]})
        config.set_dynamic_batching()
        return config

    def execute(self, requests):
        return [
            pb_utils.InferenceResponse(
                [
                    pb_utils.Tensor(f"{tensor.name()}_out", tensor.as_numpy()[:, ::-1])
                    for tensor in sorted(request.inputs(), key=lambda tensor: tensor.name())
                ]
            )
            for request in requests
        ]
