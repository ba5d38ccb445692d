# All defaults. With no overrides, this is the dropout recipe of Dive into Deep Learning.
defaults:
  - _self_
  - optimizer: sgd
  - scheduler: constant
  - model: mlp  # after optimizer and scheduler, which model=timm and data=table override
  - data: fashion_mnist
  - loss: auto
  - module: learner
  - augment: none
  - penalty: none
  - metrics: none
  - callback: none
  - logger: tensorboard
  - tune: tpe
  - optional local@_global_: default  # per-machine conf/local/default.yaml, ignored by git
  - experiment: null
  - debug: null
  - override hydra/sweeper: reglab
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

# Network
hidden: [256, 256]      # layer widths; [] is a linear model
activation: relu        # relu, leaky_relu, gelu, silu, elu, tanh or sigmoid
init: pytorch           # pytorch, normal (standard deviation 0.01), kaiming or xavier
batch_norm: false       # batch normalisation before each hidden activation
layer_norm: false       # layer normalisation before each hidden activation
skip: false             # residual connections around hidden layers of equal input and output width
dropout: auto           # one rate, or a list with one per layer; auto is 0.2, then 0.5; on a table, 0.1
input_dropout: 0        # dropout rate of the input
gaussian_dropout: 0     # Gaussian noise on the hidden units, with the variance of dropout at this rate
dropconnect: 0          # dropout rate of the hidden layers' weights
stochastic_depth: 0     # probability that a sample skips a layer; implies skip
dropout_layer: scratch  # scratch (reglab.Dropout) or torch (nn.Dropout)
members: 1              # size of an ensemble in one model, whose members share the hidden layers
embedding: none         # of numeric features: none, periodic or piecewise_linear
embedding_size: 4       # dimensions that the embedding adds to each numeric feature
frequency: 1            # standard deviation of the periodic embedding's initial frequencies
category_embedding: 0   # embedding size for categories with more levels than this; 0 keeps all one-hot

# Fine-tuning; the head is the output layer, and the backbone is the rest
freeze: false           # true trains only the head; a layer's name freezes the backbone up to and including it
backbone_lr_factor: 1   # the backbone's learning rate, as a multiple of lr

# Penalties and constraints; 0 is off
l1: 0                   # λ of λ·Σ|w|
l1_proximal: false      # apply L1 as a proximal step, which gives exact zeros
l2: 0                   # λ of λ·Σw²
l2_sp: 0                # λ of λ·Σ(w − pretrained w)²; the head decays toward 0
weight_decay: 0         # decoupled weight decay, with any optimiser
penalize_bias: false    # apply l1, l2 and weight_decay to the biases too
group_lasso: 0          # λ of λ·Σ‖incoming weights of a hidden unit‖
max_norm: 0             # maximum norm of a unit's incoming weights
spectral_norm: 0        # maximum spectral norm (largest singular value) of each layer
activation_penalty: 0   # λ of λ·the mean square of each hidden layer's outputs
label_smoothing: 0      # fraction of each label's probability that is spread over all classes
input_gradient: 0       # λ of λ·‖∂output/∂input‖²
fgsm: 0                 # ε of adversarial training
r_drop: 0               # α, the weight of the divergence between two forward passes with dropout
sam: 0                  # ρ of sharpness-aware minimisation

# Noise and averaging, applied in this order; 0 is off
swap_noise: 0           # probability that a feature is replaced by another sample's
cutout: 0               # side of a masked square, as a fraction of the image's side
mixup: 0                # probability that a sample is blended with another
mixup_alpha: 1          # α of the Beta(α, α) distribution of its weight
cutmix: 0               # probability that an image gets a patch of another
cutmix_alpha: 1         # α of the Beta(α, α) distribution of the patch's area
input_noise: 0          # standard deviation of Gaussian noise on the input
ema: 0                  # decay of an exponential moving average of the weights
swa: 0                  # final fraction of the epochs over which the weights are averaged
lookahead: 0            # fraction of the weight change of every five steps that is reverted
snapshot_ensemble: 0    # number of learning-rate cycles; averages the networks at their ends

schedule: {}            # multipliers of any strength over the run: schedule.dropout=[1,0] anneals it

# Training
class_weight: null      # balanced gives each class the same weight in the loss
lr: auto                # auto: data-dependent for SGD (Fashion-MNIST 0.5), 0.001 for Adam (tables 0.012)
momentum: auto          # of SGD; for Adam, a value above 0 replaces β₁ = 0.9; auto is the optimiser's default
beta2: auto             # β₂ of Adam; auto is the optimiser's default, 0.999
batch_size: 256         # total over all devices
epochs: auto            # passes over the training set; auto depends on its size (10 on Fashion-MNIST)
val_every: 1            # epochs between validations
patience: null          # stop after this many epochs with no improvement; null is off
monitor: auto           # val/METRIC, for any metric; auto depends on the task and the classes
shrinkage: auto         # shrink the outputs toward a constant where validation shows no clear gain; or false
select: best            # the weights that are tested and saved: best on validation, or last
seed: 0                 # settings with the same seed share the split, initial weights and batch order

# Evaluation
shift: null             # also score corrupted test sets: [noise,blur,contrast,rotation,missing], or [noise:0.3]

# Execution
accelerator: auto       # auto, cpu, gpu, cuda or mps
devices: 1              # more than one uses DDP
num_nodes: 1            # number of machines per run
precision: 32-true      # or bf16-mixed, 16-mixed
jobs: auto              # concurrent runs; auto depends on the cores, GPUs and memory
stack: auto             # train small runs of a sweep together, as one batched network; or false
loader_workers: auto    # processes per run that read streamed data; auto is one per core of the run, up to 8
out: null               # output directory; the same command with the same directory resumes
keep_last: true         # false deletes last.ckpt of finished runs, which then cannot be extended
baseline: null          # the setting to compare with, such as {dropout:0}; null is the least regularised
conditions: []          # further options that define the problem and are never ranked, such as [model]
references: auto        # also fit a linear model and gradient boosting to features; auto skips slow fits

advise: {minutes: 5}    # time budget of `reglab advise`

trainer: {}             # additional arguments of Lightning's Trainer: +trainer.gradient_clip_val=1

data:
  task: auto            # classification, regression or multilabel; auto infers it from the targets
  adapt: auto           # infer the task, scaling, splits and auto options from the data; false uses it as is
  compatibility: auto   # 0.2.0 loads and splits as that version did; auto does so in a directory it created
  stream: auto          # read the samples on demand; auto does so if they are random or too large
  train_size: null      # training samples; null is all remaining samples
  val_size: null        # validation samples; null is the predefined split, or 15% up to 5,000
  test_size: null       # test samples; null is the predefined split, or 15% up to 10,000
  extra_tests: null     # further test sets, as {NAME:PATH}; each is scored as test_NAME/METRIC
  folds: null           # K for K-fold cross-validation: seed s tests on fold s mod K
  group: auto           # a column or an array, such as a patient ID; each group stays in one split; or false
  time: auto            # a column or an array, such as the date; the latest samples are held out; or false
  label_noise: 0        # fraction of the training labels that are resampled at random
  normalize: false      # true: mean 0 and std 1; robust: by quartiles, and clipped; symmetric: to [-1, 1]; whiten

hydra:                  # reglab creates the output directories itself
  output_subdir: null
  run: {dir: .}
  sweep: {subdir: .}
