# The settings of two_tower.py, which reads this file by default.
seed_everything: 0

trainer:
  devices: 1 # for one rank on each of two GPUs: devices 2, processes_per_device 1
  strategy:
    class_path: lightning_sharedemb.SharedEmbeddingStrategy
    init_args:
      processes_per_device: 2
  max_epochs: 5
  logger: false
  enable_checkpointing: false

data:
  items: &items 10000
  users: 51200
  batch_size: 256

model:
  models:
    retrieval:
      class_path: TwoTower
      init_args:
        items: &table
          class_path: Items
          init_args: { items: *items, width: 32, lr: 0.1, bfloat16: false }
    genre:
      class_path: Genre
      init_args:
        items: *table
  # An anchor repeats settings, so it builds a second table. `share` makes the two one.
  share: [[retrieval.items, genre.items]]
  loss_weights: { genre: 0.5 }
