format_version: 2
name: apebench
keep_weights: true
tensorboard: false
checkpoint_seconds: 120.0
datasets:
- name: anisotropic
  linear: false
  source:
    path: [../../apebench/anisotropic/lines.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: []
    counts: []
    content:
      sha256: 645a51266bd844d9acaa49a15b26c73fa2aa43e8b52030237b779a586e75743c
      shape: [256, 51, 1, 160]
    supplied:
      channels: [u]
      vectors: []
      boundaries: []
  target:
    path: [../../apebench/anisotropic/train.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: []
    counts: []
    content:
      sha256: daffa960b27aa04e4a00c73559fb9796d1ee1c725ed8d7ae88830dde42dd5f37
      shape: [4, 101, 1, 160, 160]
    supplied:
      channels: [u]
      vectors: []
      boundaries: []
  validation:
    path: [../../apebench/anisotropic/validation.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: []
    counts: []
    content:
      sha256: 722e8ab801511aaf9b1e3bba8ccd3b365c86510b955046b85c11c63785f29602
      shape: [2, 101, 1, 160, 160]
    supplied:
      channels: [u]
      vectors: []
      boundaries: []
  test:
    path: [../../apebench/anisotropic/test.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: []
    counts: []
    content:
      sha256: 5c9079314de3c6c8688f40f41aebc6c48cbbae0f9a4bc0b46537135eab0df321
      shape: [30, 101, 1, 160, 160]
    supplied:
      channels: [u]
      vectors: []
      boundaries: []
- name: burgers-2d
  linear: false
  source:
    path: [../../apebench/burgers-2d/lines.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [1, 2]
    content:
      sha256: 559ec1c926a7d540c40d4ae9b3daddcb972ee954f9f810e9648522a1f7962ee0
      shape: [256, 51, 2, 160]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  target:
    path: [../../apebench/burgers-2d/train.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: b6714ad214afdb9f81d498fccf22b1e901ab4d7313a97405cf5ed00d103ef0f4
      shape: [4, 101, 2, 160, 160]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  validation:
    path: [../../apebench/burgers-2d/validation.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: 45c8de494e24fb79123126e83350355dde1f1a7d638fafedd30fd399cd997717
      shape: [2, 101, 2, 160, 160]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  test:
    path: [../../apebench/burgers-2d/test.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: b3758d77102d49ea9a6e91e62099d039be8e83b45f5fd8312dea13bd230fb8ec
      shape: [30, 101, 2, 160, 160]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  channels: [u, v]
  vectors:
  - [u, v]
- name: burgers-3d
  linear: false
  source:
    path: [../../apebench/burgers-3d/lines.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v, w]
    counts: [1, 2, 3]
    content:
      sha256: bfd87bc0afb3d27ae96525222a0b05baf644e27030cb739a4819fa0a321b0535
      shape: [256, 51, 3, 32]
    supplied:
      channels: [u0, u1, u2]
      vectors: []
      boundaries: []
  target:
    path: [../../apebench/burgers-3d/train.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v, w]
    counts: [3]
    content:
      sha256: 0ef57aacf19063ac56b064f5f0d031435a18c4e0deb9fe75bf116dc0e54da97e
      shape: [4, 101, 3, 32, 32, 32]
    supplied:
      channels: [u0, u1, u2]
      vectors: []
      boundaries: []
  validation:
    path: [../../apebench/burgers-3d/validation.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v, w]
    counts: [3]
    content:
      sha256: c856ec3aa8f0e832949465d490052703d61c8b8c7e38d5b7344e09eb2df04fd3
      shape: [2, 101, 3, 32, 32, 32]
    supplied:
      channels: [u0, u1, u2]
      vectors: []
      boundaries: []
  test:
    path: [../../apebench/burgers-3d/test.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v, w]
    counts: [3]
    content:
      sha256: 2cebd2d772a5b719a49386341b35b7c37845a6768d343b3ac8121cc922619633
      shape: [10, 101, 3, 32, 32, 32]
    supplied:
      channels: [u0, u1, u2]
      vectors: []
      boundaries: []
  channels: [u, v, w]
  vectors:
  - [u, v, w]
- name: gray-scott-2d
  linear: false
  source:
    path: [../../apebench/gray-scott-2d/lines.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: 451fdbf3177cb53ce7ad2b66798ab3cf0c2c28acef9e57d6a7175c7fda7273ed
      shape: [256, 51, 2, 160]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  target:
    path: [../../apebench/gray-scott-2d/train.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: dd86061457962f71f6f875c08e17b13dee7f234b8f12dc63b9c271b56555e1ca
      shape: [4, 101, 2, 160, 160]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  validation:
    path: [../../apebench/gray-scott-2d/validation.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: a231ec6ca1f09b5c544065ec2da121e8448abd055fd71c67ef3216346207e13a
      shape: [2, 101, 2, 160, 160]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  test:
    path: [../../apebench/gray-scott-2d/test.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: 4932b1b9a981d2154c06a74a373ee776f4588adb5e211860050848280386eb3f
      shape: [30, 101, 2, 160, 160]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  channels: [u, v]
  vectors: []
- name: gray-scott-3d
  linear: false
  source:
    path: [../../apebench/gray-scott-3d/lines.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: 81aaefc0ca91989351add9963389fa66f98dcd428c4798d8392d02498d2d4bc2
      shape: [256, 51, 2, 32]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  target:
    path: [../../apebench/gray-scott-3d/train.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: 7a393f236d62eb8faf15b56a71af8a59135f0419758694f529d6c3f461d9b9bd
      shape: [4, 101, 2, 32, 32, 32]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  validation:
    path: [../../apebench/gray-scott-3d/validation.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: e896acbff4ddd9f450097958660f5488f3ed8663d77d45de534a314ee05ba938
      shape: [2, 101, 2, 32, 32, 32]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  test:
    path: [../../apebench/gray-scott-3d/test.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: 1c9e247ba0cdc635d7555bd0db19a1effb1e48e52ec8303e06c5668dc44b3e3d
      shape: [10, 101, 2, 32, 32, 32]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  channels: [u, v]
  vectors: []
- name: kolmogorov
  linear: false
  source:
    path: [../../apebench/kolmogorov/lines.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: []
    counts: []
    content:
      sha256: cc0fa43b5bbe1c0a8071f1d233e50801a368bb2f133cf6d1b32e8612435ce13b
      shape: [32, 11, 1, 160]
    supplied:
      channels: [u]
      vectors: []
      boundaries: []
  target:
    path: [../../apebench/kolmogorov/train.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: []
    counts: []
    content:
      sha256: e61452b5e5f42f65390646bc782b946c6811845a7972d4920e8f10a08ef5fd7c
      shape: [4, 101, 1, 160, 160]
    supplied:
      channels: [u]
      vectors: []
      boundaries: []
  validation:
    path: [../../apebench/kolmogorov/validation.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: []
    counts: []
    content:
      sha256: c9840abaf357153eb737e6632539fe6236297e32c9eba3c7261b27c60441aeb6
      shape: [2, 101, 1, 160, 160]
    supplied:
      channels: [u]
      vectors: []
      boundaries: []
  test:
    path: [../../apebench/kolmogorov/test.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: []
    counts: []
    content:
      sha256: 69a7f81a12e791a1510d39003d6c1148edb74362c88d9eedc14d948b0eec46e7
      shape: [30, 101, 1, 160, 160]
    supplied:
      channels: [u]
      vectors: []
      boundaries: []
- name: kuramoto
  linear: false
  source:
    path: [../../apebench/kuramoto/lines.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: []
    counts: []
    content:
      sha256: 62b311f2716f7ba5af3e945f4fe76b8cb05da3bb45ec4bda54fde9327770de50
      shape: [256, 51, 1, 160]
    supplied:
      channels: [u]
      vectors: []
      boundaries: []
  target:
    path: [../../apebench/kuramoto/train.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: []
    counts: []
    content:
      sha256: 3c164400fe5f53e2b5fdb9629e13dc2a9427a35fff82c8b8da184e12f4260dd1
      shape: [4, 101, 1, 160, 160]
    supplied:
      channels: [u]
      vectors: []
      boundaries: []
  validation:
    path: [../../apebench/kuramoto/validation.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: []
    counts: []
    content:
      sha256: fe9bece34e6c598cf1fa941b913ced61171cd8ef2f80fd8bbf118a46cc3cee89
      shape: [2, 101, 1, 160, 160]
    supplied:
      channels: [u]
      vectors: []
      boundaries: []
  test:
    path: [../../apebench/kuramoto/test.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: []
    counts: []
    content:
      sha256: 5d1bcb010d75b4f508c9f41afb6c0139869c5df5c8f4159b6eafaef00844fa31
      shape: [30, 101, 1, 160, 160]
    supplied:
      channels: [u]
      vectors: []
      boundaries: []
data: {samples: 10000, validation: 2000, test: 0, snapshots: 21, dt: 0.05, solver_dt: 0.001, refinement: 3, seed: 0}
source: {dims: 1, resolution: 1024, initial: standard, components: all}
target: {dims: 2, resolution: 64}
model:
  kind: ffno
  options: {}
  width: 128
  modes: 16
  layers: 4
  share_axes: false
  readout: residual
  scale: none
  predicts: state
training: {iterations: 5000, batch_size: 64, learning_rate: 0.001, weight_decay: 0.01, schedule: plateau, patience: 100, stop_when_stalled: true,
  precision: auto, compile: auto, loss: relative, unroll: 1, noise: 0.0, clip: 0.0}
pretraining: {iterations: 5000, batch_size: 64, learning_rate: 0.001, weight_decay: 0.01, schedule: plateau, patience: 100,
  stop_when_stalled: true, precision: auto, compile: auto, loss: relative, unroll: 1, noise: 0.0, clip: 0.0}
split: {average_orders: true, correction_width: 16, tune_source: false}
rate: {degree: 3, width: 32, substeps: auto, mirror: auto, conserve: true, effort: 1.0, cross_width: 16}
configurations: {}
methods: {}
grid:
  configs: [R0, R1]
  sample_sizes: [4]
  seeds: [0, 1, 2]
sweep: {}
evaluation:
  rollout: 100
  starts: first
  stride: 20
  metrics: [nrmse]
  useful_below: 0.3
