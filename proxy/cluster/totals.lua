-- Merges rows into one day's totals. A row's figures only grow, so the one with more is the later.

local name, rows, seconds = ARGV[1] .. 'totals:' .. ARGV[2], cjson.decode(ARGV[3]), ARGV[4]

local function progress(figures)
  local requests, refused = string.match(figures, '(%d+),(%d+)')
  return requests + refused
end

for keys, figures in pairs(rows) do
  local known = redis.call('HGET', name, keys)
  if not known or progress(known) < progress(figures) then
    redis.call('HSET', name, keys, figures)
  end
end
redis.call('EXPIRE', name, seconds)
