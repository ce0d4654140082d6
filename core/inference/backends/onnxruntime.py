"""The ONNX Runtime backend, for imported ONNX graphs."""

from greyreid.core.inference.backends.graph import CompiledGraph, GraphBackend, SerializedGraph
from greyreid.core.inference.runtimes import create_onnx_session


class OnnxRuntimeBackend(GraphBackend):
    """Runs an ONNX graph with ONNX Runtime's CPU provider."""

    @staticmethod
    def compile_graph(
        graph: SerializedGraph, thread_count: int, stream_count: int
    ) -> CompiledGraph:
        session = create_onnx_session(graph.contents[0], max(1, thread_count // stream_count))
        input_name = session.get_inputs()[0].name
        return lambda inputs: session.run([graph.output_name], {input_name: inputs})[0]
