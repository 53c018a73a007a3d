-- One replica tells the cluster what it holds and has used, and asks for more.
-- Its entry is written whole each time, so nothing needs mending after an outage.

local prefix, message = ARGV[1], cjson.decode(ARGV[2])
local me, entries = message.run, prefix .. 'replicas'
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Slots

local elsewhere, rivals, before, replicas = {}, {}, nil, 1
local found = redis.call('HGETALL', entries)
for n = 1, #found, 2 do
  local run, entry = found[n], cjson.decode(found[n + 1])
  if entry.ends <= now then
    redis.call('HDEL', entries, run)
  elseif run == me then
    before = entry
  else
    replicas = replicas + 1
    for name, amount in pairs(entry.held) do
      elsewhere[name] = (elsewhere[name] or 0) + amount
    end
    for name, want in pairs(entry.wants) do
      rivals[name] = rivals[name] or {}
      rivals[name][run] = want
    end
  end
end

-- Replicas that wait for one thing take turns, after priority. Or one with a long queue would
-- take back each slot that it gave up.
local held, wants = message.held, {}

local function want_of(name, priority)
  local known = wants[name] or before and before.wants[name]
  return {priority = priority, since = known and known.since or now + 1}
end

local function ahead_of(name, own)
  local count = 0
  for run, other in pairs(rivals[name] or {}) do
    local is_earlier = other.since < own.since or other.since == own.since and run < me
    if other.priority > own.priority or other.priority == own.priority and is_earlier then
      count = count + 1
    end
  end
  return count
end

for name, priority in pairs(message.wants) do
  wants[name] = want_of(name, priority)
end

-- Quotas. A meter's fields are named by when their amount stops counting, and by whose it is.

local meters = {}

local function read(name)
  if not meters[name] then
    local meter, fields = {used = 0, others = {}}, redis.call('HGETALL', prefix .. name)
    for n = 1, #fields, 2 do
      local ends, run = string.match(fields[n], '(%d+) (.*)')
      if tonumber(ends) <= message.second then
        redis.call('HDEL', prefix .. name, fields[n])
      else
        meter.used = meter.used + fields[n + 1]
        if run ~= me then
          meter.others[ends] = (meter.others[ends] or 0) + fields[n + 1]
        end
      end
    end
    meters[name] = meter
  end
  return meters[name]
end

local function keep(name, ends)
  local seconds = ends - message.second + 60
  if redis.call('TTL', prefix .. name) < seconds then
    redis.call('EXPIRE', prefix .. name, seconds)
  end
end

local grown = {}
for _, count in ipairs(message.counts) do
  local name, ends, run, amount = unpack(count)
  local known = redis.call('HGET', prefix .. name, ends .. ' ' .. run)
  if amount > tonumber(known or 0) then
    redis.call('HSET', prefix .. name, ends .. ' ' .. run, amount)
  end
  if not known then
    keep(name, ends)
    table.insert(grown, name)
  end
end
for _, names in ipairs({grown, message.meters}) do
  for _, name in ipairs(names) do
    read(name)
  end
end

-- Asks

local function judge(ask)
  for _, quota in ipairs(ask.quotas) do
    if read(quota[1]).used >= quota[2] then
      return 'over'
    end
  end
  for _, share in ipairs(ask.shares) do
    local name, amount, limit, queue = unpack(share)
    local want = want_of(queue, ask.priority)
    local promised = ahead_of(queue, want) * (queue == name and 1 or limit)
    local taken = (elsewhere[name] or 0) + (held[name] or 0) + promised
    if limit > 0 and taken > 0 and taken + amount > limit then
      if queue ~= '' and not (wants[queue] and wants[queue].priority > ask.priority) then
        wants[queue] = want
      end
      return 'full'
    end
  end
  for _, share in ipairs(ask.shares) do
    local name = share[1]
    held[name] = (held[name] or 0) + share[2]
    if wants[name] then
      wants[name].since = now + 1
    end
  end
  for _, quota in ipairs(ask.quotas) do
    local name, _, ends = unpack(quota)
    if ends > 0 then
      meters[name].used = meters[name].used + 1
      if redis.call('HINCRBY', prefix .. name, ends .. ' ' .. me, 1) == 1 then
        keep(name, ends)
      end
    end
  end
  if ask.note[1] then
    redis.call('SET', prefix .. ask.note[1], ask.note[2], 'EX', ask.note[3])
  end
  return 'granted'
end

local answer = {
  was_known = before ~= nil, replicas = replicas, elsewhere = elsewhere,
  verdicts = {}, promised = {}, notes = {}, meters = {},
}
for n, ask in ipairs(message.asks) do
  answer.verdicts[n] = judge(ask)
end
for name in pairs(rivals) do
  answer.promised[name] = ahead_of(name, wants[name] or {priority = 0, since = math.huge})
end
for _, name in ipairs(message.notes) do
  answer.notes[name] = redis.call('GET', prefix .. name) or nil
end
for name, meter in pairs(meters) do
  answer.meters[name] = meter.others
end

redis.call('HSET', entries, me, cjson.encode({ends = now + message.lease, held = held, wants = wants}))
return cjson.encode(answer)
