-- Stored responses, as apis/responses/store.py keeps them: each piece once for a client, and room
-- made at the cost of whoever holds the most.

local prefix, action, client, id = ARGV[1] .. 'responses:', ARGV[2], ARGV[3], ARGV[4]
local lifetime, most_bytes = tonumber(ARGV[5]), tonumber(ARGV[6])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local sizes, tombstone = prefix .. 'sizes', prefix .. 'deleted:' .. id .. ':' .. client
local BYTES_AN_ENTRY, MOST_EXPIRED = 100, 100

-- `held` has each response's outline, each piece by its hash, its uses, and each item's response.
local function held(owner) return prefix .. 'held:' .. owner end
local function ages(owner) return prefix .. 'ages:' .. owner end

local function outline_of(owner, response)
  local text = redis.call('HGET', held(owner), 'response ' .. response)
  return text and cjson.decode(text), text
end

local function remove(owner, response)
  local outline, text = outline_of(owner, response)
  redis.call('ZREM', ages(owner), response)
  if not outline then return end
  local freed = #text + BYTES_AN_ENTRY
  for _, hash in ipairs(outline.pieces) do
    if redis.call('HINCRBY', held(owner), 'uses ' .. hash, -1) <= 0 then
      freed = freed + redis.call('HSTRLEN', held(owner), hash) + BYTES_AN_ENTRY
      redis.call('HDEL', held(owner), hash, 'uses ' .. hash)
    end
  end
  for item in pairs(outline.items) do
    redis.call('HDEL', held(owner), 'item ' .. item)
  end
  redis.call('HDEL', held(owner), 'response ' .. response)
  redis.call('ZINCRBY', sizes, -freed, owner)
end

local function touch(response)
  redis.call('ZADD', ages(client), now, response)
  redis.call('PEXPIRE', ages(client), lifetime)
  redis.call('PEXPIRE', held(client), lifetime)
end

local function used(response)
  local last = redis.call('ZSCORE', ages(client), response)
  if not last or tonumber(last) <= now - lifetime then return end
  touch(response)
  return outline_of(client, response)
end

local function make_room()
  while true do
    local owners, total, largest = redis.call('ZREVRANGE', sizes, 0, -1, 'WITHSCORES'), 0, nil
    for n = 1, #owners, 2 do
      local count = redis.call('ZCARD', ages(owners[n]))
      if count == 0 then
        redis.call('ZREM', sizes, owners[n])
        redis.call('DEL', held(owners[n]))
      else
        total = total + owners[n + 1]
        largest = largest or (count > 1 or owners[n] ~= client) and owners[n]
      end
    end
    if total <= most_bytes or not largest then return end
    remove(largest, redis.call('ZRANGE', ages(largest), 0, 0)[1])
  end
end

local actions = {}

function actions.put()
  if redis.call('EXISTS', ages(client)) == 0 then redis.call('ZREM', sizes, client) end
  remove(client, id)
  local outline = cjson.decode(ARGV[7])
  local added = #ARGV[7] + BYTES_AN_ENTRY
  for n, hash in ipairs(outline.pieces) do
    if redis.call('HINCRBY', held(client), 'uses ' .. hash, 1) == 1 then
      redis.call('HSET', held(client), hash, ARGV[7 + n])
      added = added + #ARGV[7 + n] + BYTES_AN_ENTRY
    end
  end
  for item in pairs(outline.items) do
    redis.call('HSET', held(client), 'item ' .. item, id)
  end
  redis.call('HSET', held(client), 'response ' .. id, ARGV[7])
  redis.call('ZINCRBY', sizes, added, client)
  touch(id)
  actions.tidy()
end

function actions.tidy()
  for _, owner in ipairs(redis.call('ZRANGE', sizes, 0, -1)) do
    local expired = redis.call('ZRANGEBYSCORE', ages(owner), 0, now - lifetime, 'LIMIT', 0, MOST_EXPIRED)
    for _, response in ipairs(expired) do remove(owner, response) end
  end
  make_room()
end

function actions.touch()
  used(id)
  return redis.call('EXISTS', tombstone)
end

function actions.get()
  local outline, text = used(id)
  if not outline then return end
  local found = {text}
  for n, hash in ipairs(outline.pieces) do
    found[n + 1] = redis.call('HGET', held(client), hash)
  end
  return found
end

function actions.item()
  local response = redis.call('HGET', held(client), 'item ' .. id)
  local outline = response and used(response)
  return outline and redis.call('HGET', held(client), outline.pieces[outline.items[id] + 1])
end

-- The replica that made it has a copy, and must learn that it is gone.
function actions.delete()
  local was_there = used(id) ~= nil
  if was_there or ARGV[7] == '1' then
    remove(client, id)
    redis.call('SET', tombstone, '', 'PX', lifetime)
  end
  return was_there and 1 or 0
end

return actions[action]()
