import numpy as np
from support import DIGITS

from fedsim.scenario.load import load_scenario
from fedsim.updates.assembly import build_pipeline_spec, build_server_half
from fedsim.updates.local_training import LocalTraining
from fedsim.updates.pipeline import Received
from fedsim.updates.update import Layout


def test_a_stale_narrow_update_leaves_alone_the_buffers_that_its_model_lacks():
    scenario = load_scenario(DIGITS, {"server": {"mode": "fedbuff", "concurrency": 2, "buffer": 1}})
    layout = Layout({"weight": (2,)}, {"running_mean": (2,)})
    local = LocalTraining(is_own=True, places={"narrow": np.array([0, 2])})
    spec = build_pipeline_spec(scenario, layout, local=local)
    server = build_server_half(scenario, spec, np.zeros(4, np.float32))
    for tier, delta in (("whole", [0, 0, 5, 5]), ("narrow", [0, 3])):
        server.publish()
        server.accept(Received(np.array(delta, "<f4").tobytes(), 1, 0.0, 0, 0, {"tier": tier}))
        server.commit()
    np.testing.assert_allclose(server.weights[2:], [3, 5], rtol=1e-6)
