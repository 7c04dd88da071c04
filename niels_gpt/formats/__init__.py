"""Reading and writing models in the formats that leave the trainer."""
