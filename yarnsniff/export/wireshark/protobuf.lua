-- Decodes protobuf messages into Wireshark's tree, with one filter field for each field of MESSAGES.
-- Offsets are zero-based, as in a Tvb, and `data` is the Tvb's content. Lua 5.2 has no integer operators.
local protobuf = { fields = {} }
do
  local VARINT, FIXED64, LENGTH_DELIMITED, FIXED32 = 0, 1, 2, 5
  local FIXED_SIZES = { [FIXED64] = 8, [FIXED32] = 4 }
  local MAX_DEPTH = 100
  local floor = math.floor

  -- Returns the end offset and the low and high 32 bits of the varint, or nil if it does not end by `limit`.
  local function read_varint(data, offset, limit)
    local low, high, scale = 0, 0, 1
    for index = 1, math.min(10, limit - offset) do
      local byte = data:byte(offset + index)
      if index < 5 then
        low, scale = low + byte % 128 * scale, scale * 128
      elseif index == 5 then
        low, high, scale = low + byte % 16 * scale, floor(byte % 128 / 16), 8
      else
        high, scale = (high + byte % 128 * scale) % 0x100000000, scale * 128
      end
      if byte < 128 then return offset + index, low, high end
    end
  end

  -- Returns the start and end offsets of the content after a varint length, or nil if it exceeds `limit`.
  function protobuf.read_delimited(data, offset, limit)
    local start, length, high = read_varint(data, offset, limit)
    if start and high == 0 and start + length <= limit then return start, start + length end
  end

  -- Returns the start and end offsets of a value, then the two halves of a varint; nil if it is malformed.
  local function read_value(data, offset, limit, wire_type)
    if wire_type == LENGTH_DELIMITED then return protobuf.read_delimited(data, offset, limit) end
    if wire_type == VARINT then
      local stop, low, high = read_varint(data, offset, limit)
      return stop and offset, stop, low, high
    end
    local size = FIXED_SIZES[wire_type]
    if size and offset + size <= limit then return offset, offset + size end
  end

  -- Returns the field number and wire type, then the results of read_value; nil if the tag is malformed.
  local function read_field(data, offset, limit)
    local start, tag = read_varint(data, offset, limit)
    if start then return floor(tag / 8), tag % 8, read_value(data, start, limit, tag % 8) end
  end

  -- Returns, by field number, each 32-bit varint or { start, stop } of a message; nil if it is malformed.
  function protobuf.parse_message(data, offset, limit)
    local values = {}
    while offset < limit do
      local number, _, start, stop, low = read_field(data, offset, limit)
      if not start then return nil end
      values[number], offset = low or { start, stop }, stop
    end
    return values
  end

  function protobuf.to_int32(low) return low < 0x80000000 and low or low - 0x100000000 end

  function protobuf.decode_zigzag(low) return low % 2 == 0 and floor(low / 2) or -floor(low / 2) - 1 end

  local function decode_zigzag64(low, high)
    local magnitude = Int64.new(floor(low / 2) + high % 2 * 0x80000000, floor(high / 2))
    return low % 2 == 0 and magnitude or magnitude:bnot()
  end

  -- By protobuf type: the ProtoField constructor, the wire type, and the conversion of a varint's halves.
  local SCALAR_TYPES = {
    bool = { ProtoField.bool, VARINT, function(low, high) return low + high ~= 0 end },
    int32 = { ProtoField.int32, VARINT, protobuf.to_int32 },
    sint32 = { ProtoField.int32, VARINT, protobuf.decode_zigzag },
    uint32 = { ProtoField.uint32, VARINT, function(low) return low end },
    int64 = { ProtoField.int64, VARINT, Int64.new },
    sint64 = { ProtoField.int64, VARINT, decode_zigzag64 },
    uint64 = { ProtoField.uint64, VARINT, UInt64.new },
    fixed32 = { ProtoField.uint32, FIXED32 },
    sfixed32 = { ProtoField.int32, FIXED32 },
    float = { ProtoField.float, FIXED32 },
    fixed64 = { ProtoField.uint64, FIXED64 },
    sfixed64 = { ProtoField.int64, FIXED64 },
    double = { ProtoField.double, FIXED64 },
    string = { ProtoField.string, LENGTH_DELIMITED },
    bytes = { ProtoField.bytes, LENGTH_DELIMITED },
  }
  local ENUM_TYPE, MESSAGE_TYPE = SCALAR_TYPES.int32, { ProtoField.none, LENGTH_DELIMITED }

  local definitions = {} -- by message name and field number
  for message_name, rows in pairs(MESSAGES) do
    local prefix = "hrpc." .. message_name:gsub("^hadoop%.", "") .. "."
    definitions[message_name] = {}
    for _, row in ipairs(rows) do
      local number, name, type_name = row[1], row[2], row[3]
      local enum = ENUMS[type_name]
      local field_type = enum and ENUM_TYPE or SCALAR_TYPES[type_name] or MESSAGE_TYPE
      local create_field = field_type[1]
      local field = enum and create_field(prefix .. name, name, base.DEC, enum) or create_field(prefix .. name, name)
      table.insert(protobuf.fields, field)
      definitions[message_name][number] =
        { field = field, type_name = type_name, wire_type = field_type[2], convert = field_type[3] }
    end
  end

  local unknown_field = ProtoField.bytes("hrpc.unknown_field", "Field that is not in the schema")
  table.insert(protobuf.fields, unknown_field)

  local function add_scalar(tree, definition, range, low, high)
    if definition.convert then
      tree:add(definition.field, range, (definition.convert(low, high)))
    elseif definition.type_name == "string" then
      tree:add(definition.field, range, range:string(ENC_UTF_8))
    else
      tree:add_le(definition.field, range)
    end
  end

  local function add_packed_values(tree, definition, tvb, data, offset, limit)
    while offset < limit do
      local start, stop, low, high = read_value(data, offset, limit, definition.wire_type)
      if not start then return false end
      add_scalar(tree, definition, tvb(start, stop - start), low, high)
      offset = stop
    end
    return true
  end

  -- Adds the fields between `offset` and `limit` to `tree`. Returns false if any of them is malformed.
  function protobuf.add_message(tree, message_name, tvb, data, offset, limit, depth)
    if depth > MAX_DEPTH then return false end
    local is_valid = true
    while offset < limit do
      local number, wire_type, start, stop, low, high = read_field(data, offset, limit)
      if not start then return false end
      local definition = definitions[message_name][number]
      local type_name = definition and definition.type_name
      if not definition or wire_type ~= definition.wire_type and wire_type ~= LENGTH_DELIMITED then
        tree:add(unknown_field, tvb(offset, stop - offset)):append_text(" (number " .. number .. ")")
      elseif definitions[type_name] then
        local subtree = tree:add(definition.field, tvb(offset, stop - offset))
        is_valid = protobuf.add_message(subtree, type_name, tvb, data, start, stop, depth + 1) and is_valid
      elseif wire_type == definition.wire_type then
        add_scalar(tree, definition, tvb(start, stop - start), low, high)
      else
        is_valid = add_packed_values(tree, definition, tvb, data, start, stop) and is_valid
      end
      offset = stop
    end
    return is_valid
  end
end
