"""Pretrain under a Trainer of your own, with a callback and a logger: python examples/stock_trainer.py [STEPS]"""

import sys

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger

from niels_gpt import api

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200
settings = api.load_settings("quickstart", run_dir="runs/stock")  # add text="books/" for your own text
logger = CSVLogger("runs/stock")
trainer = L.Trainer(
    max_steps=steps,
    val_check_interval=50,
    check_val_every_n_epoch=None,
    callbacks=[EarlyStopping("val_loss"), api.RunRecorder()],
    logger=logger,
)
trainer.fit(api.PretrainModule(settings), datamodule=api.PretrainDataModule(settings))
trainer.save_checkpoint("runs/stock/model.ckpt")  # `export --model` and `fit --init` take this file
print(f"The losses are in {logger.log_dir}/metrics.csv, and plotted in {api.report('runs/stock')}")
