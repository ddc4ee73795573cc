"""Trains the result of `graphopt --passes=recompute,dgc model.json out.json`, with stock Paddle alone.

    python -m paddle.distributed.launch --nproc_per_node 2 train_ranks.py

On a CPU, set PADDLE_DISTRI_BACKEND=gloo.
"""

import numpy as np
import paddle
import paddle.distributed as dist

dist.init_parallel_env()
paddle.enable_static()
paddle.set_flags({"FLAGS_enable_pir_in_executor_trace_run": True})  # keeps the planned order

executor, scope = paddle.static.Executor(), paddle.static.global_scope()
executor.run(paddle.load("out.new_state.json"))  # DGC's residuals and its step counter
weights = paddle.load("model.pdparams", return_numpy=True)
for name, array in (weights | paddle.load("model.pdopt", return_numpy=True)).items():
    scope.var(name).get_tensor().set(array, executor.place)

program, random, losses = paddle.load("out.json"), np.random.default_rng(dist.get_rank()), []
for _ in range(60):
    x = random.standard_normal((64, 128), np.float32)  # each rank has its own batches
    y = (x[:, :1] > 0).astype(np.int64)
    losses.append(executor.run(program, {"x": x, "y": y}, ["loss"])[0])

trained = {name: np.array(scope.var(name).get_tensor()) for name in weights}
np.savez(f"rank{dist.get_rank()}.npz", losses=losses, **trained)
