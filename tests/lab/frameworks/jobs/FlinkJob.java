import org.apache.flink.core.memory.MemorySegmentFactory;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/** Flink application. args[0] selects its behaviour. */
public class FlinkJob {
  static long processRecord(String behaviour, long value) throws InterruptedException {
    if (behaviour.equals("task-native-memory")) {
      var segment = MemorySegmentFactory.allocateOffHeapUnsafeMemory(1200 << 20);
      for (int offset = 0; offset < segment.size(); offset += 4096) segment.put(offset, (byte) 1);
      Thread.sleep(60_000);
    }
    return value;
  }

  public static void main(String[] args) throws Exception {
    String behaviour = args[0];
    if (behaviour.equals("main-exception")) {
      throw new IllegalArgumentException("No data for required key 'bootstrap.servers'");
    }
    var environment = StreamExecutionEnvironment.getExecutionEnvironment();
    environment.fromSequence(1, 3).map(value -> processRecord(behaviour, value)).print();
    environment.execute("orders");
  }
}
