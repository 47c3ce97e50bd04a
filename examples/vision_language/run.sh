#!/usr/bin/env bash
# Packed vision-language fine-tuning: data, training, a reload check, then inference on every card.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")

usage() {
    cat <<END
usage: run.sh [options]        Run it again with the same --out to resume.
  --out DIR          where everything is written (outputs/vision_language)
  --stages LIST      which stages to run (data,train,reload,infer)
  --samples N        training samples (2000)
  --eval-samples N   samples for inference (32)
  --steps N          training steps (20)
  --save-every N     steps between checkpoints (10)
  --pack-length N    tokens in a pack (512)
  --hidden N         the model's width, a multiple of 64 (128)
  --layers N         its depth (2)
  --kill-at N        a drill: the last rank is killed after this step
END
}

out=outputs/vision_language stages=data,train,reload,infer data_options=() train_options=()
while (($#)); do
    case $1 in
        -h | --help) usage && exit ;;
        --out) out=${2:?needs a value} ;;
        --stages) stages=${2:?needs a value} ;;
        --samples | --eval-samples) data_options+=("$1" "${2:?needs a value}") ;;
        --steps | --save-every | --pack-length | --hidden | --layers | --kill-at) train_options+=("$1" "${2:?needs a value}") ;;
        *) echo "unknown option: $1" >&2 && usage >&2 && exit 2 ;;
    esac
    shift 2
done
[[ $stages, =~ ^((data|train|reload|infer),)+$ ]] || { echo "unknown stage in: $stages" >&2 && exit 2; }

visible=${CUDA_VISIBLE_DEVICES:-$(nvidia-smi --query-gpu=index --format=csv,noheader | paste -sd,)}
IFS=, read -ra cards <<<"$visible"

if [[ $stages == *data* ]]; then
    python "$here/make_data.py" "$out/data" ${data_options[@]+"${data_options[@]}"}
fi
if [[ $stages == *train* ]]; then
    torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node="${#cards[@]}" \
        "$here/train.py" "$out" ${train_options[@]+"${train_options[@]}"}
fi
if [[ $stages == *reload* ]]; then
    python "$here/check_reload.py" "$out"
fi
if [[ $stages == *infer* ]]; then
    mkdir -p "$out/inference"
    workers=() failed=0
    for shard in "${!cards[@]}"; do
        CUDA_VISIBLE_DEVICES=${cards[shard]} python "$here/infer.py" "$out" "$shard" "${#cards[@]}" \
            >"$out/inference/card$shard.log" 2>&1 &
        workers+=($!)
    done
    for shard in "${!workers[@]}"; do
        wait "${workers[shard]}" || { echo "inference failed: see $out/inference/card$shard.log" >&2 && failed=1; }
    done
    ((failed == 0))
    python "$here/tabulate_results.py" "$out/inference" "${#cards[@]}"
fi
