#!/usr/bin/env bash
# An offline RL stage: episodes and their returns, a value model on Ray, then advantages under torchrun.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")

usage() {
    cat <<END
usage: run.sh [--out DIR] [--config FILE] [SECTION.KEY=VALUE ...]
  --out DIR           where everything is written (outputs/offline_rl)
  --config FILE       the settings (config.yaml, beside this script)
  SECTION.KEY=VALUE   changes one setting, such as train.steps=10
END
}

out=outputs/offline_rl config=$here/config.yaml changes=()
while (($#)); do
    case $1 in
        -h | --help) usage && exit ;;
        --out) out=${2:?needs a value} && shift ;;
        --config) config=${2:?needs a value} && shift ;;
        [a-z]*.*=*) changes+=("$1") ;;
        *) echo "unknown option: $1" >&2 && usage >&2 && exit 2 ;;
    esac
    shift
done

cards=$(nvidia-smi -L | wc -l)
if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then
    cards=$(tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | wc -l)
fi
echo "using $cards cards"

# Without the second, Ray swaps 127.0.0.1 for the machine's outside address.
export RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
python "$here/settings.py" "$config" "$out" ${changes[@]+"${changes[@]}"}
python "$here/make_episodes.py" "$out"
python "$here/train_value.py" "$out" "$cards"
torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node="$cards" "$here/compute_advantages.py" "$out"
