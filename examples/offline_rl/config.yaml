distributed:
  backend: nccl
  sharding_strategy: NO_SHARD

data:
  episodes: 16
  frames: 40        # The most that an episode has. One that has not arrived by then failed.
  image_size: 32
  failure_penalty: 10

model:
  width: 32

train:
  steps: 60
  batch_size: 16    # On each card.
  learning_rate: 0.005

advantages:
  lookahead: 5
  positive_share: 0.3
