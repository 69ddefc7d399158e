# Two models.
models:
  coder:
    env: [OMP_PROC_BIND=true]
    cmd: /tmp/mtptune-released/home/builds/mainline/llama-server -m /tmp/mtptune-released/model.gguf -c 1024 -t 1 --port ${PORT} -np 1 --temp 0.2  # tuned by hand
  small:
    cmd: /tmp/mtptune-released/home/builds/mainline/llama-server -m /tmp/mtptune-released/draft.gguf -c 1024 -t 1 --port ${PORT}
