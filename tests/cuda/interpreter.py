"""Runs compiled PTX on NumPy arrays.

Each register is an array with an item for each thread. The threads at the lowest program counter
run one basic block together, and shuffles and barriers wait until all their threads are there.
"""

import re
from dataclasses import dataclass

import numpy as np

from tests.cuda.instructions import PRED, TYPES, U32, PtxError, meaning
from tests.cuda.memory import POISON, LocalMemory, SharedMemory

WARP, SECTOR = 32, 32
_CTAS_AT_ONCE = 128
_MOST_BLOCKS_RUN = 1_000_000
_S64 = TYPES["s64"]
_ATOMICS = {"add": np.add, "min": np.minimum}
_ACCESS = re.compile(
    r"(ld|st|atom)\.(global|shared|local)(?:\.nc)?(?:\.(add|min))?(?:\.v([24]))?\.([bsuf]\d+)"
)


@dataclass
class Traffic:
    """Bytes of global memory, in whole sectors. A warp that touches a sector several times in one
    basic block pays for it once, as the first-level cache would arrange."""

    read: int = 0
    written: int = 0


class Kernel:
    """Parses a module with one entry."""

    def __init__(self, ptx, memory):
        self.ptx, self.memory = ptx, memory
        header, body = re.sub(r"//.*", "", ptx).split(".entry")
        signature, body = body.split("{", 1)
        self.params = re.findall(r"\.param \.[usb]64 (?:\.ptr \.align \d+ )?(\w+)", signature)
        if len(self.params) != signature.count(".param"):
            raise PtxError("every parameter must have 64 bits")
        self.tables, self.symbols = (
            [],
            dict.fromkeys(re.findall(r"\.shared .* (\w+)\[\]", header), 0),
        )
        for name, size, items in re.findall(r"\.b8 ([$\w]+)\[(\d+)\](?: = \{(.*)\})?", header):
            given = np.fromstring(items, np.uint8, sep=",")
            self.tables.append(memory.allocate(int(size)))
            self.tables[-1][:] = np.pad(given, (0, int(size) - given.size))
            self.symbols[name] = self.tables[-1].ctypes.data
        self.register_types, self.labels, self.blocks = {}, {}, [[]]
        self.local_bytes = 0
        for statement in re.findall(r"[$\w]+:|[^\s{};][^;]*;", body):
            self._add(statement.rstrip(";"))

    def _add(self, statement):
        if declared := re.fullmatch(r"\.reg\s+\.(\w+)\s+(%?\w+)(<\d+>)?", statement):
            kind = "pred" if declared[1] == "pred" else "u" + declared[1][1:]
            self.register_types[declared[2]] = TYPES[kind]
        elif declared := re.fullmatch(r"\.local\s.*\s(\w+)\[(\d+)\]", statement):
            self.symbols[declared[1]], self.local_bytes = 0, int(declared[2])
        elif statement.endswith(":"):
            self.labels[statement[:-1]] = len(self.blocks)
            self.blocks.append([])
        elif not statement.startswith(".pragma"):
            guard, opcode, rest = re.fullmatch(
                r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.S
            ).groups()
            operands = [part.strip() for part in re.findall(r"\s*\{[^}]*\}|[^,]+", rest)]
            if opcode.startswith(("shfl", "bar")):
                self.blocks.append([])
            self.blocks[-1].append((guard, opcode, _decode(opcode, operands)))
            if opcode.startswith(("bra", "ret")):
                self.blocks.append([])

    def launch(self, words, ctas, threads, shared_bytes, traffic, chosen):
        """Runs the `chosen` ones among `ctas`."""
        self.memory.snapshot()
        for start in range(0, len(chosen), _CTAS_AT_ONCE):
            batch = chosen[start : start + _CTAS_AT_ONCE]
            with np.errstate(all="ignore"):
                _Machine(self, words, batch, ctas, threads, shared_bytes, traffic).run()


def _decode(opcode, operands):
    """A function that runs the instruction on a `_Machine`."""
    if opcode in ("bra", "bra.uni", "ret"):
        return lambda machine: machine.jump(*operands)
    if opcode == "bar.sync" and operands == ["0"]:
        return _Machine.barrier
    if opcode == "prefetch.L2":
        return lambda machine: None
    if opcode == "shfl.sync.bfly.b32":
        return lambda machine: machine.shuffle(*operands)
    if opcode.startswith("ld.param."):
        return _decode(f"mov.{opcode[9:]}", [operands[0], operands[1].strip("[]")])
    if access := _ACCESS.fullmatch(opcode):
        return lambda machine: machine.access(*access.groups(), *operands)
    if opcode.startswith("mov.") and "{" in "".join(operands):
        return lambda machine: machine.repack(TYPES[opcode[4:]], *map(_names, operands))
    function, dtypes = meaning(opcode, len(operands) - 1)
    sources = list(zip(operands[1:], dtypes, strict=True))
    return lambda machine: machine.write(
        operands[0], function(*(machine.read(*s) for s in sources))
    )


def _names(operand):
    return operand.strip("{}").replace(",", " ").split()


class _Machine:
    def __init__(self, kernel, words, batch, ctas, threads, shared_bytes, traffic):
        self.kernel, self.threads, self.traffic = kernel, threads, traffic
        self.size = len(batch) * threads
        self.constants = kernel.symbols | dict(zip(kernel.params, words, strict=True))
        self.constants |= {"%nctaid.x": ctas, "%ntid.x": threads}
        self.registers = {
            "%tid.x": np.arange(self.size, dtype=U32) % threads,
            "%ctaid.x": np.repeat(batch, threads).astype(U32),
        }
        self.spaces = {
            "global": kernel.memory,
            "shared": SharedMemory(len(batch), threads, shared_bytes),
            "local": LocalMemory(self.size, kernel.local_bytes),
        }
        self.next_block = np.zeros(self.size, int)
        self.sectors = {"ld": [], "st": []}

    def run(self):
        blocks = self.kernel.blocks
        for _ in range(_MOST_BLOCKS_RUN):
            if self.next_block.min() == len(blocks):
                return
            number, threads = self._ready()
            self.next_block[threads] = number + 1
            for guard, _, instruction in blocks[number]:
                self.active = threads
                if guard:
                    self.active = threads[self.read(guard.lstrip("!"), PRED) != ("!" in guard)]
                instruction(self)
            self._count_traffic()
        raise PtxError("the kernel does not end")

    def _ready(self):
        """The first block that some threads can run, and those threads."""
        for number in np.flatnonzero(np.bincount(self.next_block)[: len(self.kernel.blocks)]):
            there, block = self.next_block == number, self.kernel.blocks[number]
            group = {"shf": WARP, "bar": self.threads}.get(block[0][1][:3]) if block else None
            if group:
                there = np.repeat(there.reshape(-1, group).all(1), group)
            if there.any():
                return number, np.flatnonzero(there)
        raise PtxError("deadlock: some threads never reach a barrier or a shuffle")

    def _register(self, name):
        if name not in self.registers:
            types = self.kernel.register_types
            dtype = types.get(name) or types[name.rstrip("0123456789")]
            garbage = np.full(self.size * dtype.itemsize, 1 if dtype == PRED else POISON, np.uint8)
            self.registers[name] = garbage.view(dtype)
        return self.registers[name]

    def read(self, operand, dtype):
        if operand in self.constants or operand[0] in "-0123456789":
            number = self.constants.get(operand)
            if number is None:
                number = (
                    int(operand[2:], 16)
                    if operand[1:2] in ("f", "d")
                    else int(operand.rstrip("U"), 0)
                )
            value = np.full(len(self.active), number % 2**64, np.uint64)
        else:
            value = self._register(operand)[self.active]
        return value.astype(PRED if dtype == PRED else f"u{dtype.itemsize}", copy=False).view(dtype)

    def write(self, name, value):
        """An integer is extended, by its own sign, to the size of the register."""
        if value.dtype.kind == "f":
            value = value.view(f"u{value.itemsize}")
        if name != "_":
            self._register(name)[self.active] = value

    def repack(self, dtype, targets, sources):
        part = TYPES[f"u{8 * dtype.itemsize // len(sources)}"]
        joined = np.stack([self.read(source, part) for source in sources], 1)
        for target, column in zip(
            targets, joined.view(f"u{dtype.itemsize // len(targets)}").T, strict=True
        ):
            self.write(target, column)

    def jump(self, label=None):
        kernel = self.kernel
        self.next_block[self.active] = kernel.labels[label] if label else len(kernel.blocks)

    def barrier(self):
        self.spaces["shared"].pass_barrier(self.active[:: self.threads] // self.threads)

    def shuffle(self, targets, source, distance, limit, members):
        distance = self.read(distance, U32)
        whole_warp = (self.read(limit, U32) == WARP - 1) & (self.read(members, U32) == 2**32 - 1)
        if not (whole_warp & (distance < WARP)).all():
            raise PtxError("a shuffle must span its whole warp, and no more")
        partner = np.arange(len(self.active)) ^ distance
        self.write(targets.split("|")[0], self.read(source, U32)[partner])

    def access(self, kind, space, operation, width, dtype, *operands):
        registers, place = operands[:2] if kind != "st" else operands[::-1]
        base, _, offset = place.strip("[]").partition("+")
        address = self.read(base, _S64) + int(offset or 0)
        if space == "shared":
            address = address.astype(np.int32).astype(_S64)
        dtype = TYPES[dtype]
        size = int(width or 1) * dtype.itemsize
        items, index = self.spaces[space].locate(self.active, address, size, dtype, kind)
        if self.traffic and space == "global":
            sectors = self.active // WARP << 48 | address // SECTOR
            self.sectors["ld" if kind == "ld" else "st"].append(sectors)
        if kind == "atom":
            old = _atomically(_ATOMICS[operation], items, index, self.read(operands[2], dtype))
            return self.write(registers, old)
        for lane, register in enumerate(_names(registers)):
            if kind == "ld":
                self.write(register, items[index + lane])
            else:
                items[index + lane] = self.read(register, dtype)

    def _count_traffic(self):
        for kind, field in (("ld", "read"), ("st", "written")):
            if touched := self.sectors[kind]:
                size = SECTOR * np.unique(np.concatenate(touched)).size
                setattr(self.traffic, field, getattr(self.traffic, field) + size)
                touched.clear()


def _atomically(function, items, index, values):
    """Applies the values one thread after another, and returns what each thread found."""
    if items.dtype.kind == "f":
        raise PtxError("a float atomic gives sums that change from run to run")
    old, order = np.empty_like(values), np.argsort(index, kind="stable")
    for same in np.split(order, np.flatnonzero(np.diff(index[order])) + 1):
        place = index[same[:1]]
        running = function.accumulate(np.concatenate([items[place], values[same]]), dtype=old.dtype)
        old[same], items[place] = running[:-1], running[-1:]
    return old
