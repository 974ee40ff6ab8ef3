"""The text of configurations for ensembles and their steps."""


def port(role, name, dims=(-1,), data_type="FP32", more=""):
    return f'{role} {{ name: "{name}" data_type: TYPE_{data_type} dims: {list(dims)} {more} }}\n'


def ports(inputs="x", outputs="y", dims=(-1,), rows=0, data_type="FP32"):
    """Inputs and outputs of one type and shape, whose names are separated by spaces."""
    listed = [("input", name) for name in inputs.split()] + [("output", name) for name in outputs.split()]
    return f"\nmax_batch_size: {rows}\n" + "".join(port(role, name, dims, data_type) for role, name in listed)


def step(model, inputs, outputs, version=-1):
    """The maps are written as `OWN=TENSOR OWN=TENSOR`."""
    maps = (
        '{} {{ key: "{}" value: "{}" }}'.format(field, *pair.split("="))
        for field, pairs in (("input_map", inputs), ("output_map", outputs))
        for pair in pairs.split()
    )
    return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}\n'


def ensemble(own_ports, *steps):
    return f'platform: "ensemble"{own_ports}ensemble_scheduling {{\n{"".join(steps)}}}\n'


def chain(*models, own_ports=None):
    """Passes x through models that each turn x into y."""
    tensors = ["x", *(f"t{index}" for index in range(1, len(models))), "y"]
    steps = (step(model, f"x={tensors[index]}", f"y={tensors[index + 1]}") for index, model in enumerate(models))
    return ensemble(own_ports or ports(), *steps)
