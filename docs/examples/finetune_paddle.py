"""Trains a ResNet in stock Paddle, in 60% of the memory that its steps would take.

python docs/examples/finetune_paddle.py OUTPUT_FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle.static import InputSpec

import graphopt
import graphopt.paddle

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
net = paddle.vision.models.resnet18(num_classes=10)
optimizer = paddle.optimizer.Momentum(0.01, parameters=net.parameters())
x, y = InputSpec([8, 3, 96, 96], name="x"), InputSpec([8], "int64", "y")
graphopt.paddle.save(folder / "model", net, paddle.nn.CrossEntropyLoss(), optimizer, [x], [y])

report = graphopt.rewrite(folder / "model.json", folder / "small.json", "fit{budget=60%}")
print(f"peak {report['before']['peak_bytes']:,} -> {report['after']['peak_bytes']:,} bytes")

trainer = graphopt.paddle.load(folder / "small.json", state=folder / "model")
images, labels = np.random.randn(8, 3, 96, 96), np.random.randint(10, size=8)
for _ in range(3):
    print("loss", trainer.step(x=images, y=labels)["loss"])
trainer.copy_to(net)
paddle.save(net.state_dict(), str(folder / "trained.pdparams"))
