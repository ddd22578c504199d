# FedAvg: local SGD, with updates averaged by sample count.
_target_: fedbench.federation.settings.TrainingConfig
clients: ${oc.select:dataset.suggested.clients,10}
clients_per_round: ${oc.select:dataset.suggested.clients_per_round,null}  # null: all
sampling: fixed  # or poisson: each client is sampled independently, clients_per_round on average
dropout: 0.0  # the probability that a sampled client sends no update
anonymous: false  # whether updates arrive shuffled and without sender IDs
rounds: ${oc.select:dataset.suggested.rounds,100}
samples_per_round: null  # examples that a client resamples in each round; null: all
arrival_rounds: 1  # a client's examples arrive in equal parts over this many initial rounds
local_epochs: 1
batch_size: ${oc.select:dataset.suggested.batch_size,32}  # null: all of a client's data
shuffle: true  # false: batches in stored order
mode: train  # or eval: BatchNorm uses its running statistics, and dropout layers are off
lr: ${oc.select:dataset.suggested.lr,0.01}
optimizer: sgd  # or adamw, whose state is reset in each round
momentum: 0.0  # of sgd
weight_decay: 0.0
max_grad_norm: ${oc.select:dataset.suggested.max_grad_norm,null}  # each step's gradient is clipped to this norm
schedule: ${oc.select:dataset.suggested.schedule,constant}  # or linear: the learning rate decays to zero over the rounds
warm_up: ${oc.select:dataset.suggested.warm_up,0}  # rounds of learning rate warm-up
central: false  # true: centralized training on all clients' data, for local_epochs per round
proximal: 0.0  # FedProx's mu
server_optimizer: sgd  # or adam
server_lr: 1.0
eval_every: ${oc.select:dataset.suggested.eval_every,1}  # null: only after the last round
fused: true  # false: always train with autograd, one client at a time
