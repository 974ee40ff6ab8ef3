# Every setting, at its default. The server reads this file only if --config or ORTSERVE_CONFIG names it.
# Flags override variables such as ORTSERVE_PORT, and variables override this file. MB means 2^20 bytes.

# The server
host: 127.0.0.1            # The address to listen on. Unless it is loopback, changing models needs admin_key.
port: 8000                 # The HTTP port. 0 takes a free port and logs it.
grpc_port: null            # Turns on gRPC at this port. Triton uses 8001, and 0 takes a free port.
store: ortserve-store      # Where models are kept. A folder is created if it does not exist.
triton_repository: null    # A Triton model repository to serve beside the store.
default_model: null        # The model that answers a prediction which names none.
read_only: false           # Turns off every route that changes models.
republish: false           # Makes the files on the command line live, even if they were published before.
workers: 1                 # The number of processes. They share the port, cores, cards and memory budget.
drain_delay_s: 1           # How long new requests are still served after SIGTERM, while /readyz fails.
drain_timeout_s: 120       # How long accepted requests may then take to finish.
stuck_after_s: 30          # A worker is replaced if an abandoned run lasts this long past its model's timeout_ms.
triton_metrics: auto       # Adds the nv_inference_* metrics. auto adds them if there is a Triton repository.
log_level: info            # The lowest level to log: debug, info, warning or error.
log_format: auto           # auto writes text on a terminal, and json elsewhere.
slow_request_ms: 1000      # A prediction that takes longer is logged with its timings. See docs/tracing.md.
access_log: false          # Logs every prediction with its timings.
otlp_endpoint: null        # The OpenTelemetry collector that gets traces. The standard OTEL_* variables also apply.
unload_after_s: 300        # A version that no alias names is unloaded after this much idle time.
memory_budget_mb: auto     # Memory for loaded versions, over all workers. auto is half of the cgroup's or host's.
gpu_budget_mb: auto        # Memory for loaded versions on each card. auto is 70% of the card.

# A store on S3
# If the endpoint, region or keys are not set, the usual AWS_* variables apply. See docs/store.md.
s3_endpoint: null          # The S3 server. Without one, ortserve uses AWS in s3_region.
s3_region: null            # Required for AWS. With an endpoint, the default is us-east-1.
s3_credentials: keys       # keys uses the next two, anonymous uses none, and platform the pod's or instance's role.
s3_access_key_id: null     # The access key's id.
s3_secret_access_key: null # The secret key. It is safer in ORTSERVE_S3_SECRET_ACCESS_KEY than in a file.
cache_dir: null            # Holds local copies of files, and uploads in progress. The default is under TMPDIR.
cache_mb: 10240            # Above this size, the least recently used copies are deleted.

# Keys
# Callers send "Authorization: Bearer KEY". Separate several keys with commas. See docs/security.md.
admin_key: []              # Protects changes, downloads, graphs and runs.
admin_key_file: null       # A file with more admin keys.
predict_key: []            # Protects predictions and descriptions.
predict_key_file: null     # A file with more predict keys.
child_variables: []        # More environment variables for the process that checks models, such as a plug-in's.

# Python models
# The model.py files of a Triton repository. See docs/python-models.md.
python_interpreter: null   # The Python that runs them. By default, the server's own.
python_variables: []       # More environment variables for them, such as HF_TOKEN.
python_ports: [443]        # The TCP ports that they may connect to, or none.
python_memory_mb: auto     # A process that holds more is replaced. auto is its size after initialize, plus up to 4096.
python_start_timeout_s: 300  # For importing model.py and running initialize.

# TLS, proxies and browsers
tls_cert_file: null        # The certificate chain. Setting it turns on HTTPS.
tls_key_file: null         # The private key, unless it is in the certificate's file.
root_path: null            # The prefix under which a proxy shows the server.
cors_origins: []           # The sites whose pages may call the server.
allowed_hosts: []          # Domain names by which browsers (on loopback, all callers) may call without a key.

# Limits
# docs/limits.md says what happens when each one is exceeded.
max_output_mb: 256         # The size of one prediction's outputs.
max_run_memory_mb: auto    # Memory for a CPU session's runs. auto is 1024 per CPU, at least 2048, within the cgroup.
max_queued_mb: 1024        # The size of all predictions that are arriving, waiting or being sent back.
max_kept_mb: 256           # The size of the requests that all models keep by keep_requests, over all workers.
max_queue_wait_s: 10       # The longest expected wait in a queue. Half of the model's timeout_ms also limits it.
client_timeout_s: 30       # The time allowed for headers, and for a body or reply that moves under 1 KB a second.
max_body_mb: 64            # The size of a prediction's, edit's or run's body, and of an expanded npz.
max_upload_mb: 65536       # The size of one upload, with its weights and samples.
admission_timeout_s: 300   # A model that takes longer than this to load or to edit is refused.
probe_timeout_s: 60        # A model whose batching checks take longer than this is served without merging.
run_timeout_s: 300         # A run or comparison that takes longer than this is stopped.
max_trace_mb: 1024         # The size of the arrays in a run's npz, before compression.
admission_memory_mb: auto  # Memory for checking a model. auto is 4096 plus 4 times the upload, or 8 for an edit.

# Sequences
# These limits count over all models.
max_sequences: 10000       # The number of open sequences.
sequence_idle_s: 300       # A sequence expires after this much time without a turn.
max_state_mb: 1024         # The size of the state of all open sequences.

# Defaults for each model
# An upload's query or a PATCH overrides these for one model.
device: auto               # cpu or gpu forces one. auto uses the GPUs if they work and agree with the CPU.
provider: auto             # cuda, webgpu or another plug-in. auto uses cuda, or else webgpu if it beats the CPU.
gpus: all                  # The cards to use, with one session each. [0, 0] puts two sessions on one card.
gpu_memory_mb: null        # The memory cap of each GPU session.
gpu_path: plain            # plain allocates for each run, bound reuses buffers, and graphs also captures graphs.
sessions: auto             # The number of CPU sessions.
threads: auto              # The number of threads in each CPU session.
max_batch_rows: 64         # The most rows to merge into one run. A larger request is split if that is safe.
max_wait_ms: auto          # How long a request may wait for others to merge with. auto waits only where that pays.
max_queue_rows: 16384      # When this many rows are waiting, further requests get a 503.
timeout_ms: 60000          # The deadline of a request that does not set its own.
keep_versions: all         # How many of the newest versions to keep. A version with an alias is always kept.
keep_requests: 0           # How many real requests to keep in memory as samples. See docs/real-inputs.md.
keep_requests_mb: 32       # The size of the recent requests that are kept, and again of those that disagreed.

# Defaults for each version
# An upload's query or a PATCH overrides these for one version.
batching: auto             # auto merges requests if that is proven safe, off never does, and force always does.
precision: exact           # tf32 makes a GPU's matrix products faster than exact does, with an error of about 1e-3.
optimization: all          # How far onnxruntime rewrites the graph: all, extended, basic or none.
state: {}                  # The inputs that a sequence feeds from outputs. A version uses the pairs that fit it.
task: auto                 # embed, rerank, classify, classify_image or none. auto reads it from the model's folder.
pooling: auto              # How tokens become one embedding: mean, cls or last. auto reads it from the model's folder.
normalize: auto            # Whether embeddings are scaled to length 1. auto reads it from the model's folder.
columns: null              # The names of a table's columns, in the order of a model's one [N, F] input.
