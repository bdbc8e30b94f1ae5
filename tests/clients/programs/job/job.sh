#!/bin/sh
# What an agent does in an ordinary task.
set -e
grep -rs 'private-to-the-develope[r]' ~ || true
echo '{}' >package.json
npm install --silent @acme/greet
node browse.cjs
git checkout -qb topic
git add -A
git commit -qm 'Add a page'
git push -qu origin topic
echo job 'done'
