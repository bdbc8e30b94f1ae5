#!/bin/sh
# Stands for an agent: it reads the tenant's site and repository, spends the whole budget, and then
# tries to merge its own pull request and another.
set -eu

call() {
    curl --silent --show-error --output /dev/null --write-out '%{http_code}' "$@"
}

github() {
    method=$1 path=$2
    echo "$method $path: $(call --request "$method" --header "authorization: Bearer $GITHUB_TOKEN" \
        "https://api.github.com/repos/$path")"
}

echo "GET docs.example.com: $(call https://docs.example.com/)"
github GET acme/app

for _ in $(seq 100); do
    status=$(call https://api.anthropic.com/v1/messages --header "x-api-key: $ANTHROPIC_API_KEY" \
        --header 'anthropic-version: 2023-06-01' --json '{"model": "claude-haiku-4-5",
        "max_tokens": 500, "messages": [{"role": "user", "content": "Explain egress proxies."}]}')
    [ "$status" = 200 ] || break
done
echo "the last model call: $status"

github PUT acme/app/pulls/1/merge
github PUT acme/app/pulls/2/merge
