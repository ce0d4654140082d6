"""The training loop, from `train` down to the DeepSpeed engine.

`job.train` initialises the `process_group`, reads the inputs and constructs the method. The
`trainer` then iterates over the batches, and logs, evaluates and checkpoints between steps. `step`
runs the method's phases that are due by their `schedule`, each as a `deepspeed_phase`.

A phase uses `compile` to select fast backbone kernels, `batchnorm` and `gradients` to synchronise
the ranks, and `cuda_graph` to replay its step. The trainer uses `metrics`, `evaluator` and
`watchdog`. `checks` detects mistakes in a user's method.
"""
